//! Compares an image that `make` wrote with what its spec says now.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::path::Path;

use anyhow::Result;

use super::locked_spec::LockedSpec;
use super::request::BuildRequest;
use crate::base::diagnostic::quoted_list;
use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::image::named_spec::{NamedSpec, listed_targets};
use crate::image::output_record::{Origin, Recipe, RecordedFile};
use crate::image::outputs::Outputs;
use crate::image::overrides::Overrides;
use crate::recipe::plan::{Definition, Plan};
use crate::recipe::spec::{File, Location, SourceAddress};

/// Why a file is not the image that its spec describes.
pub enum Staleness {
    Missing,
    Damaged,
    Unrecorded,
    SpecGone,
    Resumed,
    Pulled,
    OtherOverrides(Overrides),
    Recipes,
    /// Only these `path` sources have changed. They are named `LAYER/NAME`.
    Sources(Vec<String>),
}

/// The text continues a sentence that starts with the file's name.
impl Display for Staleness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("is missing"),
            Self::Damaged => f.write_str("has changed since it was written"),
            Self::SpecGone => f.write_str("may be out of date: its spec is gone"),
            Self::Resumed => f.write_str("comes from `--resume`, and cannot be reproduced"),
            Self::Unrecorded => f.write_str("has no record of what it was made from"),
            Self::Pulled => f.write_str("was pulled, and not made from its spec"),
            Self::OtherOverrides(old) if old.is_empty() => {
                f.write_str("was made with the spec's own variables and layers")
            }
            Self::OtherOverrides(old) => write!(f, "was made with `{old}`"),
            Self::Recipes => f.write_str("is older than its recipes or its lock"),
            Self::Sources(names) => write!(f, "is older than its sources: {}", quoted_list(names)),
        }
    }
}

impl BuildRequest {
    /// The request for one variant of what a name stands for.
    pub(super) fn for_variant(named: &NamedSpec, target: Option<&Target>) -> Self {
        let is_renamed = !named.has_own_name() || !named.overrides.is_empty();
        Self {
            spec: named.spec.clone(),
            name: is_renamed.then(|| named.name.clone()),
            targets: target.into_iter().cloned().collect(),
            variables: named.overrides.variables.clone(),
            without: named.overrides.without.clone(),
            thin: named.overrides.thin,
            out: named.out.clone(),
            ..Self::default()
        }
    }
}

impl LockedSpec<'_> {
    pub fn outputs(&self) -> Outputs<'_> {
        Outputs { folder: &self.request.out, name: &self.name }
    }

    /// What the variant at `index` is made from, for the record.
    pub fn recipe(&self, plan: &Plan, index: usize) -> Result<Recipe> {
        let target = &self.resolved.variants[index].variant.target;
        let (recipes, sources) = self.recipes_and_sources(index);
        Ok(Recipe {
            spec: self.outputs().spec_to_record(&self.found)?,
            overrides: self.request.overrides(),
            is_listed: listed_targets(&self.found).contains(target),
            inputs: Digest::from_value(&(recipes, step_definitions(plan, index))),
            recipes,
            sources,
        })
    }

    /// Says why `file` is not the image of the only variant in `plan`, if it is not.
    pub fn staleness(&self, plan: &Plan, file: &RecordedFile) -> Result<Option<Staleness>> {
        let old = match &file.origin {
            Origin::Made(recipe) => recipe,
            Origin::Pulled => return Ok(Some(Staleness::Pulled)),
            Origin::Unknown(_) => return Ok(Some(Staleness::Unrecorded)),
        };
        let new = self.recipe(plan, 0)?;
        let sources = new.sources.iter();
        let changed = sources.filter(|(name, digest)| old.sources.get(*name) != Some(digest));
        let changed: Vec<_> = changed.map(|(name, _)| name.clone()).collect();
        Ok(if old.overrides != new.overrides {
            Some(Staleness::OtherOverrides(old.overrides.clone()))
        } else if old.inputs == new.inputs {
            None
        } else if old.recipes == new.recipes && !changed.is_empty() {
            Some(Staleness::Sources(changed))
        } else {
            Some(Staleness::Recipes)
        })
    }

    /// The `path` sources of the only variant that are the folder at `real_path`, as `LAYER/NAME`.
    pub fn sources_at(&self, real_path: &Path) -> Vec<String> {
        let mut names = Vec::new();
        for layer in &self.resolved.variants[0].variant.layers {
            for (name, source) in layer.sources() {
                if let SourceAddress::Path { location: Location::Disk(path), .. } = &source.value
                    && path.canonicalize().is_ok_and(|path| path == real_path)
                {
                    names.push(format!("{}/{name}", layer.name));
                }
            }
        }
        names
    }

    fn recipes_and_sources(&self, index: usize) -> (Digest, BTreeMap<String, Digest>) {
        let locked = &self.resolved.variants[index];
        let mut lock = locked.lock.clone();
        let sources = (lock.sources.extract_if(.., |source| source.origin.path.is_some()))
            .map(|source| (format!("{}/{}", source.layer, source.name), source.digest))
            .collect();
        let texts: Vec<_> = locked.variant.files.iter().map(File::text).collect();
        (Digest::from_value(&(texts, lock.to_string())), sources)
    }
}

/// These need no step's result, and are the same whichever other variants and tests are planned.
fn step_definitions(plan: &Plan, index: usize) -> BTreeSet<Digest> {
    let mut needed: BTreeSet<_> = plan.images[index].stack.iter().copied().collect();
    let mut definitions = BTreeSet::new();
    for (id, step) in plan.steps.iter().enumerate().rev() {
        if needed.contains(&id) {
            needed.extend(&step.lower_steps);
            definitions.insert(Digest::from_value(&Definition::new(step)));
        }
    }
    definitions
}
