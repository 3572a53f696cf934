//! Refuses a stack in which layers that did not see each other disagree.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::{Build, Progress};
use crate::base::diagnostic::Diagnostic;
use crate::format::tree::{Change, find_conflict};
use crate::recipe::plan::{Action, StepId};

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
            let blobs =
                output.blobs.iter().filter(|_| !output.is_whole && !self.is_away(step, progress));
            layers.insert(
                step,
                blobs
                    .map(|blob| self.context.store.hashed_layer(blob))
                    .collect::<Result<Vec<_>>>()?,
            );
        }
        let changes = layers.iter().map(|(&step, layers)| {
            let entries = layers.iter().flat_map(|layer| &layer.index.entries).collect();
            (step, Change { entries, saw: moved.contains(&step).then_some(&steps[step].sees) })
        });
        let Some(conflict) = find_conflict(&changes.collect(), stack) else { return Ok(()) };
        // What a step saw can explain its change, so it is fetched from a cache now, and only now.
        let away: Vec<_> =
            layers.keys().copied().filter(|&step| self.is_away(step, progress)).collect();
        away.iter().try_for_each(|&step| self.bring(step, progress))?;
        if away.iter().any(|&step| !self.is_away(step, progress)) {
            return self.check_conflicts(id, progress);
        }
        let lower = &steps[conflict.lower].layer;
        let upper = &steps[conflict.upper].layer;
        let remedy = match steps[conflict.lower].action {
            Action::Deb(_) => format!("Debian packages go beneath all scripts; make `{upper}` need `{lower}`"),
            _ => "they were built without seeing each other; put one in the other's `needs`, or change the path".into(),
        };
        bail!(
            Diagnostic::failure(format!(
                "the layers `{lower}` and `{upper}` disagree on `/{}`: {}",
                conflict.path, conflict.difference
            ))
            .hint(remedy)
        )
    }
}
