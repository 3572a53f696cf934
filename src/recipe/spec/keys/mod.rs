//! A spec or a layer exactly as written.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::automatic_layers::Automatic;
use super::merge::Overlay;
use super::python::gpu_vendor_rules::GpuRules;
use super::spanned::{File, Location, Text, Written};
use super::waiver::Check;
use crate::base::diagnostic::Diagnostic;
use crate::base::target::{Target, Vendor};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Recipe {
    /// For `imgbuild list`. A spec's goes into the image.
    pub description: Option<Text>,
    /// How far it has been built and tested.
    pub status: Option<Text>,
    /// The spec whose keys and lock this one starts from.
    pub extends: Option<Text>,
    /// Layers to leave out, and packages as `pypi:NAME` or `conda:NAME`.
    pub without: Vec<Text>,
    /// More keys for a layer.
    #[serde(rename = "override")]
    pub overrides: BTreeMap<Text, Recipe>,
    /// A layer, or an image such as `docker://REGISTRY/NAME`.
    pub base: Option<Text>,
    /// The layers to ship.
    pub layers: Vec<Text>,
    /// One variant is built for each.
    pub gpus: Vec<Text>,
    /// The site for which `make` checks it.
    pub site: Option<Text>,
    /// Layers that are in the build and in the image.
    pub needs: Vec<Text>,
    /// Layers that are in the build only.
    pub build_needs: Vec<Text>,
    /// Debian packages, as apt takes them.
    pub deb: Vec<Text>,
    /// conda packages, as match specs.
    pub conda: Vec<Text>,
    /// Python packages, as pip takes them.
    pub pypi: Vec<Text>,
    /// Files of pip's requirements.
    pub requirements: Option<Written<Paths>>,
    /// A conda `environment.yml`.
    pub environment: Option<Text>,
    /// The folder of a Python project: its packages, its lock, its Python, and its own code on top.
    pub project: Option<Text>,
    /// The project's optional dependencies to install.
    pub extras: Vec<Text>,
    /// The project's dependency groups to install.
    pub groups: Vec<Text>,
    /// conda channels to ask before conda-forge, by name or by address.
    pub channels: Vec<Text>,
    pub automatic: Automatic,
    pub gpu_packages: GpuRules,
    /// Other names by which layers can need it.
    pub provides: Vec<Text>,
    /// The packages that it stands in for, such as `pypi:NAME==VERSION`.
    pub supplies: Vec<Text>,
    /// Variables for `{{name}}`, with their defaults.
    pub vars: BTreeMap<Text, Text>,
    /// The image's environment.
    pub env: BTreeMap<Text, Written<EnvValue>>,
    /// More apt repositories, and indexes of wheels.
    pub repos: BTreeMap<Text, Repo>,
    /// Files for the script, each at `/build/NAME`.
    pub sources: BTreeMap<Text, Source>,
    pub build: Build,
    /// Scripts that run in the finished image.
    pub test: Vec<Test>,
    /// Patterns of the files that serve one GPU each.
    pub kernel_files: Vec<Text>,
    /// Findings of `check` that are no fault.
    pub waive: Vec<Waive>,
    pub entrypoint: Option<Written<Vec<Text>>>,
    pub cmd: Option<Written<Vec<Text>>>,
    pub labels: BTreeMap<Text, Text>,
    pub workdir: Option<Text>,
    /// More keys for one vendor (`rocm`, `cuda`, `xpu`) or one target.
    pub when: BTreeMap<Text, Recipe>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string in quotes, or a list of folders")]
pub enum EnvValue {
    Replace(String),
    /// Folders to put in front of a search path.
    Prepend(Vec<String>),
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a path in quotes, or a list of paths")]
pub enum Paths {
    One(String),
    Several(Vec<String>),
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Repo {
    pub deb: Option<Text>,
    pub suites: Vec<Text>,
    pub components: Vec<Text>,
    pub key: Option<Written<Key>>,
    pub accept_expired: Option<bool>,
    pub priority: Option<u16>,
    pub pypi: Option<Text>,
    pub flat: Option<bool>,
    pub packages: Vec<Text>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a path in quotes, or a table with `url` and `fingerprint`")]
pub enum Key {
    Path(String),
    Url { url: String, fingerprint: String },
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[serde(expecting = "a table with `path`, `url`, `git`, `pypi` or `deb`")]
pub struct Source {
    pub path: Option<Text>,
    pub exclude: Vec<Text>,
    pub include: Vec<Text>,
    pub url: Option<Text>,
    pub sha256: Option<Text>,
    pub git: Option<Text>,
    pub rev: Option<Text>,
    pub submodules: Option<bool>,
    pub pypi: Option<Text>,
    pub deb: Option<Text>,
    pub patches: Vec<Text>,
}

impl Source {
    /// The keys that say where it comes from. A source has one.
    pub fn addresses(&self) -> impl Iterator<Item = &Text> {
        [&self.path, &self.url, &self.git, &self.pypi, &self.deb].into_iter().flatten()
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Build {
    /// Whether it is built once for each target, and told that.
    pub per_gpu: Option<Written<bool>>,
    pub deb: Vec<Text>,
    pub conda: Vec<Text>,
    pub pypi: Vec<Text>,
    /// Such as `3GiB`.
    pub memory_per_job: Option<Text>,
    /// Its time on one core, such as `20 min`.
    pub cost: Option<Text>,
    pub env: BTreeMap<Text, Written<EnvValue>>,
    /// A shell script. What it changes outside `/build` and `/tmp` is the layer.
    pub run: Option<Text>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `run`")]
pub struct Test {
    pub run: Text,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `check`, `path` and `reason`")]
pub struct Waive {
    pub check: Check,
    pub path: Text,
    pub reason: Text,
}

impl Recipe {
    pub fn parse_spec(file: &File) -> Result<Self, Diagnostic> {
        let recipe: Self = file.parse()?;
        recipe.check_conditions()?;
        let overrides = recipe.and_conditional().flat_map(|keys| keys.overrides.values());
        overrides.into_iter().try_for_each(Self::check_layer)?;
        Ok(recipe)
    }

    pub fn parse_layer(file: &File) -> Result<Self, Diagnostic> {
        let recipe: Self = file.parse()?;
        recipe.check_layer().map(|()| recipe)
    }

    fn check_conditions(&self) -> Result<(), Diagnostic> {
        for (condition, keys) in &self.when {
            Condition::parse(condition)?;
            if let Some(misplaced) =
                keys.gpus.iter().chain(&keys.extends).chain(keys.when.keys()).next()
            {
                return Err(
                    misplaced.error("`gpus`, `extends` and `when` cannot stand under `when`")
                );
            }
        }
        Ok(())
    }

    /// The keys that no layer may have, each with its first value.
    pub(super) fn keys_of_a_spec(&self) -> [(&'static str, Option<&Text>); 8] {
        [
            ("base", self.base.as_ref()),
            ("extends", self.extends.as_ref()),
            ("gpus", self.gpus.first()),
            ("layers", self.layers.first()),
            ("override", self.overrides.keys().next()),
            ("project", self.project.as_ref()),
            ("site", self.site.as_ref()),
            ("without", self.without.first()),
        ]
    }

    fn check_layer(&self) -> Result<(), Diagnostic> {
        for keys in self.and_conditional() {
            if let Some((key, misplaced)) =
                keys.keys_of_a_spec().into_iter().find_map(|(key, it)| Some((key, it?)))
            {
                return Err(misplaced
                    .error(format!("`{key}` belongs in a spec, and this is a layer"))
                    .hint("a layer lists the layers beneath it in `needs`"));
            }
        }
        self.check_conditions()
    }

    /// These keys with those of `top` laid over them.
    pub fn under(mut self, top: Self) -> Self {
        self.overlay(top);
        self
    }

    /// The sources, patches and keys that lie beside it.
    pub fn named_files(&self) -> impl Iterator<Item = Location> {
        self.and_conditional().flat_map(|keys| {
            let sources = keys.sources.values().flat_map(|it| it.path.iter().chain(&it.patches));
            let keys = keys.repos.values().filter_map(|repo| match repo.key.as_ref()? {
                key @ Written { value: Key::Path(path), .. } => Some(key.locate(path)),
                _ => None,
            });
            sources.map(|path| path.locate(&path.value)).chain(keys)
        })
    }

    /// These keys, and those under each `when`.
    pub fn and_conditional(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.when.values())
    }

    /// The keys that hold for `target`: the vendor's, then the processor's, then its features'.
    pub fn for_target(&self, target: Option<&Target>) -> Result<Self, Diagnostic> {
        let mut matching = Vec::new();
        for (condition, keys) in &self.when {
            match (Condition::parse(condition)?, target) {
                (Condition::Vendor(vendor), Some(target)) if vendor == target.vendor() => {
                    matching.push((None, keys));
                }
                (Condition::Target(wanted), Some(target)) if wanted.covers(target) => {
                    matching.push((Some(wanted), keys));
                }
                _ => {}
            }
        }
        matching.sort_by(|a, b| a.0.cmp(&b.0));
        let mut recipe = Self { when: BTreeMap::new(), ..self.clone() };
        for (_, keys) in matching {
            recipe.overlay(keys.clone());
        }
        Ok(recipe)
    }
}

enum Condition {
    Vendor(Vendor),
    Target(Target),
}

impl Condition {
    fn parse(text: &Text) -> Result<Self, Diagnostic> {
        if let Some(vendor) =
            Vendor::ALL.into_iter().find(|it| text.eq_ignore_ascii_case(it.name()))
        {
            return Ok(Self::Vendor(vendor));
        }
        text.parse().map(Self::Target).map_err(|_| {
            let known = Vendor::ALL.map(Vendor::name).into_iter().chain(Target::processors());
            Diagnostic::unknown("vendor or target", text, known).at(&text.place())
        })
    }
}
