//! Specs and layers: from TOML as written to variants with no template or condition left.

mod automatic_layers;
mod expand;
mod expansion;
mod generated_layers;
mod graph;
pub mod json_schema;
mod keys;
mod layer;
mod merge;
mod packages;
mod providers;
pub mod python;
mod repo;
mod site;
mod source;
mod spanned;
mod startup;
mod variables;
mod variant;
mod waiver;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

pub use automatic_layers::{Catalogue, KnownLayer, PackageRecipe, Release};
pub use expansion::{BuildSetup, Expansion, Python, PythonFrom, SourceBuild};
pub use generated_layers::{
    BUILT_FOLDER, DESCRIBE_VARIABLE, PROJECT_FOLDER, PROJECT_LAYER, PYTHON,
};
pub use keys::Recipe;
pub use layer::{Layer, Resources, Script, Test};
pub use packages::{Asks, Ecosystem, Supply};
pub use repo::{DEBIAN_REPOS, Key, Repo, url};
pub use site::{Runtime, Scheduler, Site};
pub use source::{Selection as FileSelection, Skeleton, Source, SourceAddress, patched_by};
pub use spanned::{File, Location, Text, Written};
pub use startup::{CONDA_PREFIX, DEFAULT_PATH, environment, script_environment};
pub use variant::{Library, Variant};
pub use waiver::{Check, PathPatterns, Waiver};

use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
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
        let mut recipe = Recipe::parse_spec(file)?;
        let mut files = vec![file.clone()];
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

    /// For errors that are about no line of it.
    pub fn start(&self) -> Written<()> {
        self.files[0].text_at(0..0, String::new()).with(())
    }

    /// Whether `text` is written in the spec itself, or in one that it extends.
    pub fn holds(&self, text: &Text) -> bool {
        self.lineage
            .iter()
            .flat_map(Recipe::and_conditional)
            .any(|keys| keys.pypi.iter().any(|own| own.is_at(text)))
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
        let evaluate = |target| graph::evaluate(self, target, selection, library, None);
        let variants: Vec<_> = targets.into_iter().map(evaluate).collect::<Result<_>>()?;
        // Solving adds layers for Python packages, and only then can it be told what is a typo.
        if !variants.iter().any(Variant::has_python_packages) {
            self.check_usage(selection, &variants)?;
        }
        Ok(variants)
    }

    /// `written`, which is one of [`Self::variants`], with what solving adds to it.
    pub fn expand(
        &self,
        written: &Variant,
        expansion: &Expansion,
        selection: &Selection,
        (library, catalogue): (&dyn Library, &Catalogue),
    ) -> Result<Variant> {
        let expanding = expand::Expanding { expansion, written, catalogue };
        let is_idle = expansion.is_empty() && expansion.constraints.is_empty();
        graph::evaluate(
            self,
            written.target.as_ref(),
            selection,
            library,
            (!is_idle).then_some(expanding),
        )
    }

    /// Refuses a change to a variable or a layer that none of `variants` has.
    pub fn check_usage<'a>(
        &self,
        selection: &Selection,
        variants: impl IntoIterator<Item = &'a Variant>,
    ) -> Result<(), Diagnostic> {
        let mut usage = Usage::default();
        variants.into_iter().for_each(|variant| usage.extend(&variant.usage));
        usage.check(&self.recipe, selection)
    }
}

#[cfg(test)]
pub mod tests;
