//! A spec evaluated for one GPU target, and the trait through which its recipes are found.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;

use super::expansion::{Expansion, SourceBuild};
use super::layer::Layer;
use super::packages::{Ecosystem, Supply};
use super::python::gpu_vendor_rules::GpuRules;
use super::site::Site;
use super::spanned::{File, Location, Spanned, Text};
use super::thin::Thin;
use super::variables::Usage;
use crate::base::target::Target;

/// Where recipes are found.
pub trait RecipeFinder {
    fn layer(&self, name: &str) -> Result<Option<File>>;
    fn layer_names(&self) -> Result<Vec<String>>;
    /// Reads the spec that a value of `extends` names.
    fn parent(&self, extends: &Text) -> Result<File>;
    /// Reads a site by its name or its path.
    fn site(&self, site: &Text) -> Result<Site>;
    fn file(&self, location: &Location) -> Result<Option<File>>;
    fn has_file(&self, location: &Location) -> bool;
    /// The names of the folders in a folder.
    fn list(&self, folder: &Location) -> Result<Vec<String>>;
    /// The folder that holds `specs/` and `layers/`.
    fn root(&self) -> Location;
    /// The path of `location` relative to [`Self::root`], if it lies inside.
    fn relative(&self, location: &Location) -> Option<PathBuf>;
}

/// A spec for one target.
#[derive(Debug)]
pub struct Variant {
    pub target: Option<Target>,
    pub description: Option<String>,
    /// The machine that it is meant for.
    pub site: Option<Site>,
    pub thin: Thin,
    /// The reference of the base, if that is an image.
    pub base_image: Option<Text>,
    /// The base, if that is a layer, and what it needs.
    pub base_layers: BTreeSet<String>,
    /// The layers, sorted by depth and then by name, so that each follows all that it sees. The
    /// image's top layer is last.
    pub layers: Vec<Layer>,
    /// The specs, the layers and the files that they import, as they were written.
    pub files: Vec<File>,
    /// The layers and the packages that are left out.
    pub without: BTreeSet<String>,
    pub gpu_rules: GpuRules,
    /// Notes for the user on how the packages were changed to suit the target.
    pub package_changes: Vec<String>,
    /// What the recipes probably do not mean to say for this target.
    pub warnings: Vec<String>,
    pub expansion: Expansion,
    pub(super) usage: Usage,
}

impl Variant {
    pub fn layer(&self, name: &str) -> Option<&Layer> {
        self.layers.iter().find(|layer| layer.name == name)
    }

    /// Whether any layer requires a Python package.
    pub fn has_python_packages(&self) -> bool {
        self.layers
            .iter()
            .any(|layer| layer.installs_python_packages() || !layer.pypi.build.is_empty())
    }

    /// The package whose wheel the layer `name` builds.
    pub fn built_by(&self, name: &str) -> Option<&SourceBuild> {
        self.expansion.builds.iter().find(|build| build.layer == name && !build.has_recipe)
    }

    /// The build that makes a wheel of this version of a package.
    pub fn wheel_build(&self, name: &str, version: &str) -> Option<&SourceBuild> {
        let mut builds = self.expansion.builds.iter();
        builds.find(|build| build.name == name && build.version == version && !build.has_recipe)
    }

    /// The newest release of CUDA or ROCm that both its GPU and its site's driver run.
    pub fn newest_runtime(&self) -> Option<pep440_rs::Version> {
        let site = self.site.as_ref().filter(|site| site.can_run(self.target.as_ref()));
        let driver = site.and_then(|site| site.driver.as_deref());
        let limits = driver.into_iter().chain(self.gpu_rules.runtime.as_deref());
        limits.filter_map(|release| release.parse().ok()).min()
    }

    /// Makes the layer `name` the top layer, and drops every layer that neither it nor `helpers`
    /// see. The top layer takes over the repositories of the dropped layers.
    pub fn narrow_to(&mut self, name: &str, helpers: &[&str]) {
        let wanted = self
            .layers
            .iter()
            .filter(|layer| layer.name == name || helpers.contains(&layer.name.as_str()));
        let kept: BTreeSet<_> = wanted
            .flat_map(|layer| layer.visible_layers.iter().chain([&layer.name]))
            .cloned()
            .collect();
        let dropped: Vec<_> =
            self.layers.extract_if(.., |layer| !kept.contains(&layer.name)).collect();
        self.layers.sort_by_key(|layer| layer.name == name);
        let top = self.layers.last_mut().expect("the layer is one of the variant's");
        for layer in dropped {
            top.repos.extend(layer.repos);
            top.indexes.extend(layer.indexes);
            top.channels.extend(layer.channels);
        }
        self.expansion.builds.retain(|build| kept.contains(&build.layer));
    }

    /// The layers that are in the image, lowest first.
    pub fn shipped(&self) -> Vec<&Layer> {
        let top = self.layers.last().expect("the spec is a layer");
        self.select(&top.needs).chain([top]).collect()
    }

    /// The layers with these names, lowest first.
    pub fn select(&self, names: &BTreeSet<String>) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|layer| names.contains(&layer.name))
    }

    /// Lists the packages that the layers supply, each with its layer. A build-only layer can
    /// supply only virtual packages, since a real one would be missing from the image.
    pub fn supplies(&self, ecosystem: Ecosystem) -> Vec<(&Layer, &Spanned<Supply>)> {
        let shipped = self.shipped();
        let all = self
            .layers
            .iter()
            .flat_map(|layer| layer.supplied(ecosystem).map(move |supply| (layer, supply)));
        let counts = |(layer, supply): &(&Layer, &Spanned<Supply>)| {
            supply.value.name.starts_with("__")
                || shipped.iter().any(|other| other.name == layer.name)
        };
        all.filter(counts).collect()
    }
}
