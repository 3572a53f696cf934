//! Refuses a stack in which layers that did not see each other disagree.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::{Build, Progress};
use crate::diagnostic::Diagnostic;
use crate::plan::StepId;
use crate::tree::{Change, find_conflict};

impl Build<'_> {
    /// Checks the stack that step `id` sees.
    pub(super) fn check_conflicts(&self, id: StepId, progress: &Progress) -> Result<()> {
        let steps = &self.plan.steps;
        let stack = &steps[id].sees;
        // A step that lies on just what it saw cannot be in conflict.
        let moved: BTreeSet<_> = (stack.iter().enumerate())
            .filter_map(|(height, &step)| (steps[step].sees != stack[..height]).then_some(step))
            .collect();
        if moved.is_empty() {
            return Ok(());
        }

        let mut layers = BTreeMap::new();
        for &step in stack.iter().chain(moved.iter().flat_map(|&step| &steps[step].sees)) {
            // Every step saw the base image.
            let output = progress.output(step);
            let blobs = output.blobs.iter().filter(|_| !output.is_whole);
            layers.insert(
                step,
                blobs.map(|blob| self.engine.store.layer(blob)).collect::<Result<Vec<_>>>()?,
            );
        }
        let changes = layers.iter().map(|(&step, layers)| {
            let entries = layers.iter().flat_map(|layer| &layer.index.entries).collect();
            (step, Change { entries, saw: moved.contains(&step).then_some(&steps[step].sees) })
        });
        let Some(conflict) = find_conflict(&changes.collect(), stack) else { return Ok(()) };
        let (lower, upper) = (&steps[conflict.lower].layer, &steps[conflict.upper].layer);
        bail!(
            Diagnostic::failure(format!(
                "the layers `{lower}` and `{upper}` disagree on `/{}`: {}",
                conflict.path, conflict.difference
            ))
            .hint("they were built without seeing each other; put one in the other's `needs`, or change the path")
        )
    }
}
