//! Which step runs when. Each has a thread, which fetches its files, waits for what it sees, and then
//! waits for a free job.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Error, Result};

use super::Build;
use crate::event::{Event, activity};
use crate::plan::{Action, Definition, Key, StepId};
use crate::slots::{Slots, lock};
use crate::store::Output;

pub struct Done {
    pub output: Output,
    /// Whether it ran in this build.
    pub ran: bool,
}

/// The result of each step, once it is known. `None` if the build stopped before it.
pub struct Progress(Vec<OnceLock<Option<Done>>>);

impl Progress {
    pub fn get(&self, id: StepId) -> Option<&Done> {
        self.0[id].get()?.as_ref()
    }

    pub fn output(&self, id: StepId) -> &Output {
        &self.get(id).expect("it is asked for only after it is done").output
    }
}

/// Settles a step as not done if its thread ends in any other way, so that nobody waits for ever.
struct Settle<'a>(&'a OnceLock<Option<Done>>);

impl Drop for Settle<'_> {
    fn drop(&mut self) {
        self.0.get_or_init(|| None);
    }
}

impl Build<'_> {
    /// A step's key, if all that it sees is done.
    pub(super) fn key(&self, id: StepId, progress: &Progress) -> Option<Key> {
        let step = &self.plan.steps[id];
        let outputs = step.sees.iter().map(|&seen| Some(&progress.get(seen)?.output));
        let outputs: Vec<_> = outputs.collect::<Option<_>>()?;
        let contents: Vec<_> =
            outputs.into_iter().filter(|it| !it.blobs.is_empty()).map(Output::content).collect();
        Some(Definition::of(step).key(&contents))
    }

    /// What the store already has.
    pub fn cached(&self) -> Progress {
        let progress = Progress(self.plan.steps.iter().map(|_| OnceLock::new()).collect());
        for (id, result) in progress.0.iter().enumerate() {
            if let Some(output) =
                self.key(id, &progress).and_then(|key| self.engine.store.result(key))
            {
                result.get_or_init(|| Some(Done { output, ran: false }));
            }
        }
        progress
    }

    pub fn run_all(&self) -> Result<Progress> {
        let progress = self.run(0..self.plan.steps.len())?;
        // Keys do not say which layers saw each other, so a cached finish proves nothing about that.
        for finish in self.plan.images.iter().filter_map(|image| image.stack.last().copied()) {
            if progress.get(finish).is_some_and(|done| !done.ran) {
                self.check_conflicts(finish, &progress)?;
            }
        }
        Ok(progress)
    }

    /// Brings the `wanted` steps, and all that they see, to a result.
    pub(super) fn run(&self, wanted: impl IntoIterator<Item = StepId>) -> Result<Progress> {
        let mut wanted = BTreeSet::from_iter(wanted);
        for (id, step) in self.plan.steps.iter().enumerate().rev() {
            if wanted.contains(&id) {
                wanted.extend(&step.sees);
            }
        }
        let run = Run {
            build: self,
            progress: self.cached(),
            jobs: Slots::new(self.engine.jobs),
            failure: Mutex::default(),
        };
        std::thread::scope(|scope| {
            for id in wanted.into_iter().filter(|&id| run.progress.get(id).is_none()) {
                let run = &run;
                scope.spawn(move || run.settle(id));
            }
        });
        let recorded = self.record_history(&run.progress);
        match lock(&run.failure).take() {
            Some(failure) => Err(failure),
            None => recorded,
        }?;
        Ok(run.progress)
    }
}

struct Run<'a> {
    build: &'a Build<'a>,
    progress: Progress,
    jobs: Slots,
    /// The first one. Steps that are running finish, so that their work is kept. No other starts.
    failure: Mutex<Option<Error>>,
}

impl Run<'_> {
    fn settle(&self, id: StepId) {
        let result = Settle(&self.progress.0[id]);
        match self.reach(id) {
            Ok(done) => drop(result.0.set(done)),
            Err(error) => {
                lock(&self.failure).get_or_insert(error);
                self.build.engine.fetcher.cancel();
            }
        }
    }

    fn reach(&self, id: StepId) -> Result<Option<Done>> {
        let (build, engine) = (self.build, self.build.engine);
        let (step, label) = (&build.plan.steps[id], build.plan.label(id));
        // Its key is not known yet. If it turns out to be cached, a failed download does not matter.
        let fetched = engine.fetcher.fetch_all(&build.downloads(step));
        for &seen in &step.sees {
            self.progress.0[seen].wait();
        }
        let Some(key) = build.key(id, &self.progress) else { return Ok(None) };
        let waiting = format!("Waiting for another build of {label}");
        let _exclusive = engine.store.lock(key.0, || engine.observer.notify(Event::Note(&waiting)));
        if let Some(output) = engine.store.result(key) {
            return Ok(Some(Done { output, ran: false }));
        }
        fetched?;

        let _job = self.jobs.take();
        if lock(&self.failure).is_some() {
            return Ok(None);
        }
        let output = activity(engine.observer, &label, || match &step.action {
            Action::Image(_) => {
                build.variant_of(step).base.as_ref().context("no base")?.import(engine.store)
            }
            _ => build.run_step(id, key, &self.progress),
        })?;
        Ok(Some(Done { output: engine.store.set_result(key, &output)?, ran: true }))
    }
}
