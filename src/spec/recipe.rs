//! A spec or a layer exactly as written.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::overlay::Overlay;
use super::text::{File, Location, Text, Written};
use super::waiver::Check;
use crate::diagnostic::Diagnostic;
use crate::target::{Target, Vendor};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Recipe {
    pub description: Option<Text>,
    pub status: Option<Text>,
    pub extends: Option<Text>,
    pub without: Vec<Text>,
    #[serde(rename = "override")]
    pub overrides: BTreeMap<Text, Recipe>,
    pub base: Option<Text>,
    pub layers: Vec<Text>,
    pub gpus: Vec<Text>,
    pub site: Option<Text>,
    pub needs: Vec<Text>,
    pub build_needs: Vec<Text>,
    pub deb: Vec<Text>,
    pub conda: Vec<Text>,
    pub pypi: Vec<Text>,
    pub requirements: Option<Written<Paths>>,
    pub environment: Option<Text>,
    pub provides: Vec<Text>,
    pub supplies: Vec<Text>,
    pub vars: BTreeMap<Text, Text>,
    pub env: BTreeMap<Text, Written<EnvValue>>,
    pub repos: BTreeMap<Text, Repo>,
    pub sources: BTreeMap<Text, Source>,
    pub build: Build,
    pub test: Vec<Test>,
    pub kernel_files: Vec<Text>,
    pub waive: Vec<Waive>,
    pub entrypoint: Option<Written<Vec<Text>>>,
    pub cmd: Option<Written<Vec<Text>>>,
    pub labels: BTreeMap<Text, Text>,
    pub workdir: Option<Text>,
    pub when: BTreeMap<Text, Recipe>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "expected a string in quotes, or a list of folders")]
pub enum EnvValue {
    Replace(String),
    /// Folders to put in front of a search path.
    Prepend(Vec<String>),
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a path in quotes, or a list of paths")]
pub enum Paths {
    One(String),
    Several(Vec<String>),
}

#[derive(Clone, Debug, Default, Deserialize)]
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

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a path in quotes, or a table with `url` and `fingerprint`")]
pub enum Key {
    Path(String),
    Url { url: String, fingerprint: String },
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[serde(expecting = "a table with `path`, `url`, `git`, `pypi` or `deb`")]
pub struct Source {
    pub path: Option<Text>,
    pub exclude: Vec<Text>,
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

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Build {
    pub per_gpu: Option<Written<bool>>,
    pub deb: Vec<Text>,
    pub conda: Vec<Text>,
    pub pypi: Vec<Text>,
    pub memory_per_job: Option<Text>,
    pub cost: Option<Text>,
    pub env: BTreeMap<Text, Written<EnvValue>>,
    pub run: Option<Text>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `run`")]
pub struct Test {
    pub run: Text,
}

#[derive(Clone, Debug, Deserialize)]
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

    fn check_layer(&self) -> Result<(), Diagnostic> {
        for keys in self.and_conditional() {
            let of_a_spec = [
                ("base", keys.base.as_ref()),
                ("extends", keys.extends.as_ref()),
                ("gpus", keys.gpus.first()),
                ("layers", keys.layers.first()),
                ("override", keys.overrides.keys().next()),
                ("site", keys.site.as_ref()),
                ("without", keys.without.first()),
            ];
            if let Some((key, misplaced)) =
                of_a_spec.into_iter().find_map(|(key, it)| Some((key, it?)))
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
