//! Which step runs when. Each has a thread, which fetches its files, waits for what it sees, and then
//! waits for its share of the machine.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};

use anyhow::{Error, Result};

use super::Build;
use super::cache_lookup::CacheLookup;
use super::resource_budget::Budget;
use super::step::RunOptions;
use crate::base::event::{Event, activity};
use crate::base::parallel::lock;
use crate::recipe::plan::{Action, Step, StepId};
use crate::recipe::spec::Resources;
use crate::storage::store::Output;
use crate::system::resource_limits;

pub struct Done {
    pub output: Output,
    /// Whether it ran in this build.
    pub ran: bool,
}

/// The result of each step, once it is known. `None` if the build stopped before it.
pub struct Progress(Vec<OnceLock<Option<Done>>>);

impl Progress {
    pub(super) fn new(steps: usize) -> Self {
        Self((0..steps).map(|_| OnceLock::new()).collect())
    }

    pub(super) fn set(&self, id: StepId, done: Done) {
        self.0[id].get_or_init(|| Some(done));
    }

    pub fn get(&self, id: StepId) -> Option<&Done> {
        self.0[id].get()?.as_ref()
    }

    pub fn output(&self, id: StepId) -> &Output {
        &self.get(id).expect("it is asked for only after it is done").output
    }

    /// The outputs that form the root of `step`, lowest first.
    pub(super) fn seen_by(&self, step: &Step) -> impl Iterator<Item = Output> {
        let outputs = step.sees.iter().map(|&id| self.output(id).for_target(step.view.as_ref()));
        outputs.filter(|output| !output.blobs.is_empty())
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
    pub fn run_all(&self) -> Result<Progress> {
        let progress = self.run(&self.goals())?;
        // Keys do not say which layers saw each other, so a cached finish proves nothing about that.
        for finish in self.plan.images.iter().filter_map(|image| image.stack.last().copied()) {
            if progress.get(finish).is_some_and(|done| !done.ran) {
                self.check_conflicts(finish, &progress)?;
            }
        }
        Ok(progress)
    }

    /// Brings `goals` to a result, with their files in the store.
    pub(super) fn run(&self, goals: &BTreeSet<StepId>) -> Result<Progress> {
        let CacheLookup { progress, needed } = self.gather(goals)?;
        for &id in &needed {
            progress.get(id).map_or(Ok(()), |done| self.check_gpu_code(id, &done.output))?;
        }
        let run = Run {
            build: self,
            progress,
            budget: Budget::new(self.context.jobs.get(), resource_limits::memory()),
            needed: needed.clone(),
            failure: Mutex::default(),
        };
        self.require_hosts(run.pending().map(|(_, step)| step))?;
        run.announce_costs();
        std::thread::scope(|scope| {
            for id in needed.into_iter().filter(|&id| run.progress.get(id).is_none()) {
                let run = &run;
                scope.spawn(move || run.settle(id));
            }
        });
        let recorded = self.record_history(&run.progress);
        if let Some(failure) = lock(&run.failure).take() {
            // What was finished before it is worth sharing.
            self.publish(&run.progress).ok();
            return Err(failure);
        }
        recorded?;
        Ok(run.progress)
    }
}

struct Run<'a> {
    build: &'a Build<'a>,
    progress: Progress,
    budget: Budget,
    needed: BTreeSet<StepId>,
    /// The first one. Steps that are running finish, so that their work is kept. No other starts.
    failure: Mutex<Option<Error>>,
}

impl Run<'_> {
    fn pending(&self) -> impl Iterator<Item = (StepId, &Step)> {
        let pending = self.needed.iter().filter(|&&id| self.progress.get(id).is_none());
        pending.map(|&id| (id, &self.build.plan.steps[id]))
    }

    /// How many scripts and tests could run beside step `id`, itself included.
    fn sharers(&self, id: StepId) -> usize {
        let mut waiting = BTreeSet::from([id]);
        let mut sharers = 1;
        for (other, step) in self.pending().filter(|&(other, _)| other != id) {
            let is_script = matches!(step.action, Action::Script { .. } | Action::Test { .. });
            let must_wait = step.sees.iter().any(|seen| waiting.contains(seen));
            sharers += usize::from(is_script && !must_wait);
            if is_script || must_wait {
                waiting.insert(other);
            }
        }
        sharers
    }

    fn announce_costs(&self) {
        for (id, step) in self.pending() {
            let Action::Script { demand: demand @ Resources { cost: Some(cost), .. }, .. } =
                step.action
            else {
                continue;
            };
            let jobs = self.budget.most_for(demand);
            let minutes = (cost.as_secs() / jobs as u64).div_ceil(60);
            let time = if minutes < 120 {
                format!("{minutes} min")
            } else {
                format!("{} hours", (minutes + 30) / 60)
            };
            let note =
                format!("`{}` will take about {time}, with JOBS={jobs}", self.build.plan.label(id));
            self.build.context.observer.notify(Event::Note(&note));
        }
    }

    fn settle(&self, id: StepId) {
        let result = Settle(&self.progress.0[id]);
        // The result is stored first, so that a waiver costs no second compile.
        let checked = |done: Done| self.build.check_gpu_code(id, &done.output).map(|()| done);
        match self.reach(id).and_then(|done| done.map(checked).transpose()) {
            Ok(done) => drop(result.0.set(done)),
            Err(error) => {
                lock(&self.failure).get_or_insert(error);
                self.build.context.fetcher.cancel();
            }
        }
    }

    fn reach(&self, id: StepId) -> Result<Option<Done>> {
        let build = self.build;
        let context = self.build.context;
        let step = &build.plan.steps[id];
        let label = build.plan.label(id);
        // Its key is not known yet. If it turns out to be cached, a failed download does not matter.
        let fetched = build.downloads(step).and_then(|it| context.fetcher.fetch_all(&it));
        for &seen in &step.sees {
            self.progress.0[seen].wait();
        }
        let Some(key) = build.key(id, &self.progress) else { return Ok(None) };
        let waiting = format!("Waiting for another build of {label}");
        let _exclusive =
            context.store.lock(key.0, || context.observer.notify(Event::Note(&waiting)));
        if let Some(output) = build.finished_elsewhere(key)? {
            return Ok(Some(Done { output, ran: false }));
        }
        fetched?;

        let grant = match step.action {
            Action::Script { demand, .. } => self.budget.take(demand, self.sharers(id)),
            Action::Test { .. } => self.budget.take(Resources::default(), self.sharers(id)),
            _ => self.budget.take(Resources::default(), usize::MAX),
        };
        if lock(&self.failure).is_some() {
            return Ok(None);
        }
        let output = activity(context.observer, &label, || {
            build.run_step(
                id,
                key,
                &self.progress,
                RunOptions { jobs: grant.jobs(), repeats_in: None },
            )
        })?;
        crate::system::glibc::return_free_memory();
        let key = if output.is_resumed { key.resumed() } else { key };
        Ok(Some(Done { output: context.store.set_result(key, &output)?, ran: true }))
    }
}
