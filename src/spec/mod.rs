//! Specs and layers: from TOML as written to variants with no template or condition left.

mod layer;
mod recipe;
mod settings;
mod site;
mod text;
mod variables;
mod variant;
mod waiver;

use std::collections::BTreeMap;

use anyhow::{Result, bail};

pub use layer::{Asks, Layer, Repo, Script, Source, SourceAddress, Test};
pub use recipe::Recipe;
pub use settings::{CONDA_PREFIX, DEFAULT_PATH, environment, script_environment};
pub use site::Site;
pub use text::{File, Location, Text};
pub use variant::{Library, Variant};
pub use waiver::{Check, PathPatterns, Waiver};

use crate::diagnostic::Diagnostic;
use crate::target::Target;
use variables::Usage;

/// The layer that a spec's own layer keys form.
pub const TOP_LAYER: &str = "spec";

pub struct Spec {
    pub name: String,
    pub recipe: Recipe,
    file: File,
    /// The targets that it lists, in its order.
    pub targets: Vec<Target>,
}

impl Spec {
    pub fn parse(name: &str, file: &File) -> Result<Self> {
        let recipe = Recipe::parse_spec(file)?;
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
        Ok(Self { name: name.into(), recipe, file: file.clone(), targets })
    }

    /// One variant for each listed target and then for each of `extra`, or one with no target.
    /// `overrides` come from `--set`.
    pub fn variants(
        &self,
        extra: &[Target],
        overrides: &BTreeMap<String, String>,
        library: &dyn Library,
    ) -> Result<Vec<Variant>> {
        let mut targets: Vec<_> = self.targets.iter().map(Some).collect();
        for target in extra {
            if !targets.contains(&Some(target)) {
                targets.push(Some(target));
            }
        }
        if targets.is_empty() {
            targets.push(None);
        }
        let mut usage = Usage::default();
        let variants = (targets.into_iter())
            .map(|target| variant::evaluate(self, target, overrides, library, &mut usage))
            .collect::<Result<_>>()?;
        usage.check(&self.recipe, overrides)?;
        Ok(variants)
    }
}

#[cfg(test)]
pub mod tests;
