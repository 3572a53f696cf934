//! Specs and layers: from TOML as written to variants with no template or condition left.

mod catalogue;
mod check_name;
mod expansion;
mod generated_layers;
mod graph;
pub mod json_schema;
mod keys;
mod layer;
mod names;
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

pub use catalogue::{Catalogue, KnownLayer, PackageRecipe};
pub use check_name::Check;
pub use expansion::{BuildSetup, Expansion, Python, PythonFrom, SourceBuild};
pub use generated_layers::{
    BUILT_FOLDER, DESCRIBE_VARIABLE, PROJECT_FOLDER, PROJECT_LAYER, PYTHON,
};
pub use keys::{Recipe, Release};
pub use layer::{Layer, Resources, Script, Test};
pub use packages::{Ecosystem, Requirements, Supply};
pub use repo::{DEBIAN_REPOS, Key, Repo, url};
pub use site::{Runtime, Scheduler, Site};
pub use source::{FileSelection, Skeleton, Source, SourceAddress, patch_target};
pub use spanned::{File, Location, Spanned, Text};
pub use startup::{CONDA_PREFIX, DEFAULT_PATH, environment, script_environment};
pub use variant::{Library, Variant};
pub use waiver::{PathPatterns, Waiver};

use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
use variables::Usage;

/// The layer that a spec's own layer keys form.
pub const TOP_LAYER: &str = "spec";
/// A chain of `extends` that is this long is taken to be a cycle.
const MAX_ANCESTORS: usize = 16;

pub struct Spec {
    pub name: String,
    /// The spec's keys, merged over those of the specs that it extends.
    recipe: Recipe,
    /// The spec's own file, and then those of the specs that it extends.
    pub files: Vec<File>,
    /// The unmerged keys of each of those files.
    lineage: Vec<Recipe>,
    /// The targets that the spec lists, in the order written.
    pub targets: Vec<Target>,
}

/// Which variants of a spec are wanted, and what the command line changes in them.
#[derive(Default)]
pub struct Selection {
    /// An empty list means all the targets of the spec.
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
            recipe = keys.clone().merged_with(recipe);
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

    /// The start of the spec's file, for errors that are not about one line.
    pub fn start(&self) -> Spanned<()> {
        self.files[0].text_at(0..0, String::new()).with(())
    }

    /// Whether `text` is a `pypi` entry of the spec itself, or of a spec that it extends.
    pub fn has_pypi_entry(&self, text: &Text) -> bool {
        self.lineage
            .iter()
            .flat_map(Recipe::self_and_conditional)
            .any(|keys| keys.pypi.iter().any(|own| own.has_same_span(text)))
    }

    /// Merges the keys for `target`. A spec's plain keys override its parent's `when` tables.
    fn for_target(&self, target: Option<&Target>) -> Result<Recipe, Diagnostic> {
        let mut recipe = Recipe::default();
        for keys in self.lineage.iter().rev() {
            recipe = recipe.merged_with(keys.for_target(target)?);
        }
        Ok(recipe)
    }

    /// Evaluates one variant for each listed target, and then one for each other selected target.
    /// With no target at all, there is a single variant.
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
        // Solving adds layers for Python packages, so typos can only be found after it.
        if !variants.iter().any(Variant::has_python_packages) {
            self.check_usage(selection, &variants)?;
        }
        Ok(variants)
    }

    /// Evaluates `written`, one of [`Self::variants`], again with what solving adds to it.
    pub fn expand(
        &self,
        written: &Variant,
        expansion: &Expansion,
        selection: &Selection,
        library: &dyn Library,
        catalogue: &Catalogue,
    ) -> Result<Variant> {
        let context = graph::ExpansionContext { expansion, written, catalogue };
        let adds_nothing = expansion.is_empty() && expansion.constraints.is_empty();
        graph::evaluate(
            self,
            written.target.as_ref(),
            selection,
            library,
            (!adds_nothing).then_some(context),
        )
    }

    /// Refuses a change to a variable or a layer that none of `variants` has.
    pub fn check_usage<'a>(
        &self,
        selection: &Selection,
        variants: impl IntoIterator<Item = &'a Variant>,
    ) -> Result<(), Diagnostic> {
        let mut usage = Usage::default();
        for variant in variants {
            usage.extend(&variant.usage);
        }
        usage.check(&self.recipe, selection)
    }
}

#[cfg(test)]
pub mod tests;
