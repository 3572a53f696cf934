//! Finds out which steps have a result already, here or in a cache, and which of those are needed.
//!
//! A key takes only digests, so a step that is not shipped, and that nothing has to run on, stays
//! wherever it is. A colleague's compiler is never downloaded.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::Build;
use super::schedule::{Done, Progress};
use crate::base::event::activity;
use crate::base::parallel::side_by_side;
use crate::recipe::plan::{Action, Definition, Key, StepId};
use crate::storage::store::Output;

pub struct CacheLookup {
    pub progress: Progress,
    /// The steps that must have a result, and whose files must be here.
    pub needed: BTreeSet<StepId>,
}

impl Build<'_> {
    /// A step's key, if all that it sees is done.
    pub(super) fn key(&self, id: StepId, progress: &Progress) -> Option<Key> {
        let step = &self.plan.steps[id];
        step.sees.iter().try_for_each(|&seen| progress.get(seen).map(drop))?;
        let contents: Vec<_> = progress.seen_by(step).map(|output| output.content()).collect();
        Some(Definition::of(step).key(&contents))
    }

    /// The images' layers and their tests.
    pub(super) fn goals(&self) -> BTreeSet<StepId> {
        let is_test = |id: &StepId| matches!(self.plan.steps[*id].action, Action::Test { .. });
        let stacks = self.plan.images.iter().flat_map(|image| image.stack.iter().copied());
        stacks.chain((0..self.plan.steps.len()).filter(is_test)).collect()
    }

    pub(super) fn lookup(&self, goals: &BTreeSet<StepId>) -> Result<CacheLookup> {
        // Results that are known, needed, and not to be had. Their steps run again.
        let mut lost = BTreeSet::<StepId>::new();
        loop {
            let progress = Progress::new(self.plan.steps.len());
            for id in (0..self.plan.steps.len()).filter(|id| !lost.contains(id)) {
                if let Some(output) = self.look_up(id, &progress)? {
                    progress.set(id, Done { output, ran: false });
                }
            }
            let mut needed = goals.clone();
            for (id, step) in self.plan.steps.iter().enumerate().rev() {
                if needed.contains(&id) && progress.get(id).is_none() {
                    needed.extend(&step.sees);
                }
            }
            let count = lost.len();
            lost.extend(
                needed
                    .iter()
                    .filter(|&&id| self.is_away(id, &progress) && !self.is_offered(id, &progress)),
            );
            if lost.len() == count {
                return Ok(CacheLookup { progress, needed });
            }
        }
    }

    /// Surveys, and brings here the files of every needed step that has a result.
    pub(super) fn gather(&self, goals: &BTreeSet<StepId>) -> Result<CacheLookup> {
        loop {
            let lookup = self.lookup(goals)?;
            let away: Vec<_> =
                lookup.needed.iter().filter(|&&id| self.is_away(id, &lookup.progress)).collect();
            if away.is_empty() {
                return Ok(lookup);
            }
            // A cache that fails here offers nothing in the next round.
            side_by_side(away.len(), self.context.jobs.get(), |number| {
                self.bring(*away[number], &lookup.progress)
            })?;
        }
    }

    fn look_up(&self, id: StepId, progress: &Progress) -> Result<Option<Output>> {
        let step = &self.plan.steps[id];
        let store = self.context.store;
        if matches!(step.action, Action::Image(_)) {
            return Ok(self
                .variant_of(step)
                .base
                .as_ref()
                .map(crate::image::base_image::BaseImage::output));
        }
        let Some(key) = self.key(id, progress) else { return Ok(None) };
        if let Some(output) = store.result(key) {
            return Ok(Some(output));
        }
        match self.caches.iter().find_map(|cache| cache.result(key)) {
            Some(output) => store.set_result(key, &output).map(Some),
            None => Ok(self.resumed_result(key)),
        }
    }

    fn resumed_result(&self, key: Key) -> Option<Output> {
        self.context.store.whole_result(key.resumed()).filter(|_| self.options.resumes)
    }

    /// Whether the step has a result whose files are not in the store.
    pub(super) fn is_away(&self, id: StepId, progress: &Progress) -> bool {
        progress.get(id).is_some_and(|done| !self.context.store.has_output(&done.output))
    }

    fn is_offered(&self, id: StepId, progress: &Progress) -> bool {
        matches!(self.plan.steps[id].action, Action::Image(_))
            || self.cache_with(id, progress).is_some()
    }

    fn cache_with(
        &self,
        id: StepId,
        progress: &Progress,
    ) -> Option<&super::shared_cache::Cache<'_>> {
        let key = self.key(id, progress)?;
        self.caches.iter().find(|cache| cache.result(key).as_ref() == Some(progress.output(id)))
    }

    pub(super) fn bring(&self, id: StepId, progress: &Progress) -> Result<()> {
        let step = &self.plan.steps[id];
        activity(self.context.observer, &format!("fetch {}", self.plan.label(id)), || {
            if matches!(step.action, Action::Image(_)) {
                self.variant_of(step)
                    .base
                    .as_ref()
                    .context("no base")?
                    .import(&self.context.fetcher)?;
            } else if let Some(cache) = self.cache_with(id, progress) {
                cache.fetch(progress.output(id));
            }
            Ok(())
        })
    }

    /// A result with its files, for a key that was not known when the build began.
    pub(super) fn finished_elsewhere(&self, key: Key) -> Result<Option<Output>> {
        let store = self.context.store;
        if let Some(output) = store.whole_result(key).or_else(|| self.resumed_result(key)) {
            return Ok(Some(output));
        }
        let fetched =
            self.caches.iter().find_map(|cache| cache.result(key).filter(|it| cache.fetch(it)));
        fetched.map(|output| store.set_result(key, &output)).transpose()
    }
}
