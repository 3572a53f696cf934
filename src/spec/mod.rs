//! Specs and layers: from TOML as written to variants with no template or condition left.

mod graph;
mod imports;
mod layer;
mod overlay;
mod packages;
mod providers;
mod recipe;
mod repo;
pub mod schema;
mod settings;
mod site;
mod source;
mod text;
mod variables;
mod variant;
mod waiver;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

pub use imports::build_advice;
pub use layer::{Demand, Layer, Script, Test};
pub use packages::{Asks, Ecosystem, Supply};
pub use recipe::Recipe;
pub use repo::{Key, Repo};
pub use settings::{CONDA_PREFIX, DEFAULT_PATH, environment, script_environment};
pub use site::{Runtime, Scheduler, Site};
pub use source::{Source, SourceAddress, patched_by};
pub use text::{File, Location, Text, Written};
pub use variant::{Library, Variant};
pub use waiver::{Check, PathPatterns, Waiver};

use crate::diagnostic::Diagnostic;
use crate::target::Target;
use variables::Usage;

/// The layer that a spec's own layer keys form.
pub const TOP_LAYER: &str = "spec";
/// Specs that extend each other get this deep.
const MAX_ANCESTORS: usize = 16;

pub struct Spec {
    pub name: String,
    /// With the keys of those that it extends.
    recipe: Recipe,
    /// Its own, and then those of the specs that it extends.
    pub files: Vec<File>,
    /// One for each file.
    lineage: Vec<Recipe>,
    /// The targets that it lists, in its order.
    pub targets: Vec<Target>,
}

/// Which variants of a spec are wanted, and how they depart from it.
#[derive(Default)]
pub struct Selection {
    /// Empty for all that the spec lists.
    pub targets: Vec<Target>,
    pub variables: BTreeMap<String, String>,
    pub without: BTreeSet<String>,
}

impl Spec {
    pub fn parse(name: &str, file: &File, library: &dyn Library) -> Result<Self> {
        let (mut recipe, mut files) = (Recipe::parse_spec(file)?, vec![file.clone()]);
        let mut lineage = vec![recipe.clone()];
        while let Some(extends) = recipe.extends.take() {
            if files.len() == MAX_ANCESTORS {
                bail!(extends.error("these specs extend each other"));
            }
            let parent = library.parent(&extends)?;
            let keys = Recipe::parse_spec(&parent)?;
            recipe = keys.clone().under(recipe);
            lineage.push(keys);
            files.push(parent);
        }
        if recipe.base.is_none() {
            bail!(
                Diagnostic::bad_input("the spec has no `base`")
                    .at(&file.start())
                    .hint("add `base = \"debian-13\"`, or name an image: `base = \"oci:./dir\"`")
            );
        }
        let mut targets = Vec::new();
        for gpu in &recipe.gpus {
            let target = gpu.parse().map_err(|error: Diagnostic| error.at(&gpu.place()))?;
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        Ok(Self { name: name.into(), recipe, files, lineage, targets })
    }

    /// A spec's plain keys beat what the spec that it extends has under `when`.
    fn for_target(&self, target: Option<&Target>) -> Result<Recipe, Diagnostic> {
        let mut oldest_first = self.lineage.iter().rev();
        oldest_first
            .try_fold(Recipe::default(), |below, keys| Ok(below.under(keys.for_target(target)?)))
    }

    /// One variant for each listed target and then for each other selected one, or one with no target.
    pub fn variants(&self, selection: &Selection, library: &dyn Library) -> Result<Vec<Variant>> {
        let mut targets: Vec<_> = self.targets.iter().map(Some).collect();
        for target in &selection.targets {
            if !targets.contains(&Some(target)) {
                targets.push(Some(target));
            }
        }
        if targets.is_empty() {
            targets.push(None);
        }
        let mut usage = Usage::default();
        let variants = (targets.into_iter())
            .map(|target| graph::evaluate(self, target, selection, library, &mut usage))
            .collect::<Result<_>>()?;
        usage.check(&self.recipe, selection)?;
        Ok(variants)
    }
}

#[cfg(test)]
pub mod tests;
