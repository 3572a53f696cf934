//! The layers that imgbuild adds by itself, and the keys by which a layer says when.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;

use super::keys::Recipe;
use super::packages::Ecosystem;
use super::python::gpu_vendor_rules::GpuRules;
use super::spanned::{File, Location};
use super::variant::Library;
use crate::base::target::Target;

/// When a layer is added to a spec that does not name it. A package is written `pypi:NAME`, `conda:NAME`
/// or `deb:NAME`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Automatic {
    /// A variant for a GPU gets this layer if it has one of these packages.
    pub with: Vec<String>,
    /// A package's build gets this layer if it imports or requires one of these.
    pub imports: Vec<String>,
    /// A package's build gets this layer if its source has a file that matches one of these patterns.
    pub compiles: Vec<String>,
    /// Limits `compiles` to sources whose build files hold one of these words.
    pub mentions: Vec<String>,
    /// Whether a build that gets this layer is made once for each target.
    pub per_gpu: Option<bool>,
    /// Variables for the builds that get this layer.
    pub build_env: BTreeMap<String, String>,
    /// Whether this layer builds the package that it supplies even if that has a wheel.
    pub replaces_wheel: Option<bool>,
    /// The layer is not added if the image has one of these. `base:NAME` is a Python package of the base
    /// image, and `command:NAME` is one of its programs.
    pub unless: Vec<String>,
    /// The values that variables take when this layer is added for a package in `with`.
    pub vars: BTreeMap<String, String>,
    /// For each variable, the packages whose version it takes. The first that the image has counts.
    pub follows: BTreeMap<String, Vec<String>>,
    /// For each package, a layer that this one needs if the image has that package.
    pub needs_beside: BTreeMap<String, String>,
    /// Python packages that are left out, because what this layer installs takes their place.
    pub replaces: Vec<String>,
    /// What goes with each range of versions of the first package in `with`, from the oldest on.
    pub releases: Vec<Release>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `below` and `runtime`")]
pub struct Release {
    /// The first version that is not in this range.
    pub below: String,
    /// The release of CUDA or ROCm that these versions are built with.
    pub runtime: String,
    /// The values that variables take for these versions.
    #[serde(default)]
    pub vars: BTreeMap<String, String>,
}

/// Every layer that there is, as it holds for one target. The project's come before the catalogue's.
pub struct Catalogue {
    layers: Vec<KnownLayer>,
}

pub struct KnownLayer {
    pub name: String,
    pub file: File,
    recipe: Recipe,
}

/// How a layer builds one package.
pub struct PackageRecipe<'a> {
    pub layer: &'a KnownLayer,
    /// The variable that takes the version, unless the layer builds just one.
    pub variable: Option<String>,
}

impl Catalogue {
    /// A layer that cannot be read is passed over. Whoever names it is told why.
    pub fn read(library: &dyn Library, target: Option<&Target>) -> Result<Self> {
        let read = |name: String| {
            let file = library.layer(&name).ok()??;
            let recipe = Recipe::parse_layer(&file).ok()?.for_target(target).ok()?;
            Some(KnownLayer { name, file, recipe })
        };
        let mut layers: Vec<_> = library.layer_names()?.into_iter().filter_map(read).collect();
        layers.sort_by_key(|layer| matches!(layer.file.location(), Location::Catalogue(_)));
        Ok(Self { layers })
    }

    pub fn layers(&self) -> impl Iterator<Item = &KnownLayer> {
        self.layers.iter()
    }

    pub fn layer(&self, name: &str) -> Option<&KnownLayer> {
        self.layers.iter().find(|layer| layer.name == name)
    }

    /// The rules of all layers together, and the files that hold any.
    pub fn gpu_rules(&self) -> (GpuRules, Vec<File>) {
        let mut all = Recipe::default();
        let mut files = Vec::new();
        for layer in self.layers.iter().rev() {
            let gpu_packages = layer.recipe.gpu_packages.clone();
            files.extend((gpu_packages != GpuRules::default()).then(|| layer.file.clone()));
            all = all.under(Recipe { gpu_packages, ..Recipe::default() });
        }
        (all.gpu_packages, files)
    }

    /// The layers that can build this version of a Python package.
    pub fn recipes_for(
        &self,
        name: &str,
        version: &str,
    ) -> impl Iterator<Item = PackageRecipe<'_>> {
        self.layers.iter().filter_map(move |layer| {
            let supplies =
                layer.recipe.supplies.iter().filter_map(|supply| supply.strip_prefix("pypi:"));
            let mut supplies = supplies.filter(|supply| Ecosystem::Pypi.package_in(supply) == name);
            let supplied = supplies.next()?.split_once("==")?.1.trim();
            layer.recipe.build.run.as_ref()?;
            if supplied == version {
                return Some(PackageRecipe { layer, variable: None });
            }
            // A layer whose source does not follow the version would give another one.
            let variable = supplied.strip_prefix("{{")?.strip_suffix("}}")?.trim().to_owned();
            layer.source_of_version(&variable)?;
            Some(PackageRecipe { layer, variable: Some(variable) })
        })
    }
}

impl KnownLayer {
    pub fn automatic(&self) -> &Automatic {
        &self.recipe.automatic
    }

    pub fn is_per_gpu(&self) -> bool {
        self.recipe.build.per_gpu.as_ref().is_some_and(|per_gpu| per_gpu.value)
    }

    pub fn default_of(&self, variable: &str) -> Option<&str> {
        self.recipe.vars.iter().find(|(name, _)| name.value == variable).map(|(_, value)| &**value)
    }

    /// The name of the source whose address holds `variable`.
    pub fn source_of_version(&self, variable: &str) -> Option<&str> {
        let holds =
            |text: &super::Text| text.replace(' ', "").contains(&format!("{{{{{variable}}}}}"));
        let mut sources = self.recipe.sources.iter();
        let (name, _) =
            sources.find(|(_, source)| source.addresses().chain(&source.rev).any(holds))?;
        Some(name)
    }
}
