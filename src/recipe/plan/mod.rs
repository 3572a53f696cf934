//! Turns locked variants into a graph of steps. Pure: it reads no file and no store.
//!
//! A step sees only its own layer and what that needs. Equal steps are one step, whichever variants
//! use them.

mod cache_key;
mod planner;
mod step;

use std::collections::BTreeMap;

pub use cache_key::{Definition, Key};
pub use step::{Action, Input, Step, StepId};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::recipe::lock::Lock;
use crate::recipe::spec::Variant;

/// A locked variant.
pub struct VariantInputs<'a> {
    pub variant: &'a Variant,
    pub lock: &'a Lock,
    pub base: Option<&'a Base>,
    /// The digest of the recipes, the lock and the bill of materials that its image carries.
    pub record: Digest,
}

/// What the plan needs to know of a base image.
pub struct Base {
    pub digest: Digest,
    pub env: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Plan {
    /// Each step comes after all that it sees.
    pub steps: Vec<Step>,
    /// One for each variant, in the order in which they were added.
    pub images: Vec<PlannedImage>,
}

pub struct PlannedImage {
    /// The steps whose outputs are the image's layers, lowest first. The last is the finish.
    pub stack: Vec<StepId>,
    pub env: BTreeMap<String, String>,
}

impl Plan {
    pub fn add_variant(
        &mut self,
        subject: &VariantInputs<'_>,
        with_tests: bool,
    ) -> Result<(), Diagnostic> {
        let image = planner::plan_image(self, subject, with_tests)?;
        self.images.push(image);
        Ok(())
    }

    /// A step's name, with its targets unless every variant shares it.
    pub fn label(&self, id: StepId) -> String {
        let step = &self.steps[id];
        if step.variants.len() == self.images.len() {
            return step.name.clone();
        }
        let targets: Vec<_> = step
            .variants
            .values()
            .filter_map(|it| it.target.as_ref())
            .map(ToString::to_string)
            .collect();
        format!("{} [{}]", step.name, targets.join(", "))
    }
}

#[cfg(test)]
mod tests;
