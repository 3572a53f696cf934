//! A spec as it holds for one target.

use std::collections::BTreeSet;

use anyhow::Result;

use super::layer::Layer;
use super::packages::{Ecosystem, Supply};
use super::site::Site;
use super::text::{File, Location, Text, Written};
use crate::target::Target;

/// Where recipes are found.
pub trait Library {
    fn layer(&self, name: &str) -> Result<Option<File>>;
    fn layer_names(&self) -> Result<Vec<String>>;
    /// The spec that a value of `extends` means.
    fn parent(&self, extends: &Text) -> Result<File>;
    /// The site that a name or a path means.
    fn site(&self, site: &Text) -> Result<Site>;
    fn file(&self, location: &Location) -> Result<Option<File>>;
}

/// A spec for one target.
#[derive(Debug)]
pub struct Variant {
    pub target: Option<Target>,
    pub description: Option<String>,
    /// The machine that it is meant for.
    pub site: Option<Site>,
    /// The reference of the base, if that is an image.
    pub base_image: Option<Text>,
    /// The base, if that is a layer, and what it needs.
    pub base_layers: BTreeSet<String>,
    /// By depth and then name, so each follows all that it sees. The spec's own is last.
    pub layers: Vec<Layer>,
    /// The specs, the layers and the files that they import, as they were written.
    pub files: Vec<File>,
}

impl Variant {
    /// The layers that are in the image, lowest first.
    pub fn shipped(&self) -> Vec<&Layer> {
        let top = self.layers.last().expect("the spec is a layer");
        self.select(&top.needs).chain([top]).collect()
    }

    /// The layers with these names, lowest first.
    pub fn select(&self, names: &BTreeSet<String>) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|layer| names.contains(&layer.name))
    }

    /// What its layers stand in for, each with the layer that does. A layer that is for the build only
    /// can supply a virtual package, and nothing that the image would then lack.
    pub fn supplies(&self, ecosystem: Ecosystem) -> Vec<(&Layer, &Written<Supply>)> {
        let shipped = self.shipped();
        let all = self
            .layers
            .iter()
            .flat_map(|layer| layer.supplied(ecosystem).map(move |it| (layer, it)));
        let counts = |(layer, supply): &(&Layer, &Written<Supply>)| {
            supply.value.name.starts_with("__") || shipped.iter().any(|it| it.name == layer.name)
        };
        all.filter(counts).collect()
    }
}
