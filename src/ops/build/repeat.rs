//! Runs steps again under other conditions, and compares what they make.
//!
//! Each is given what it saw the first time. So every step that differs is itself to blame, and if
//! none does, a build from nothing gives the same image.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use rustix::fs::StatVfsMountFlags;

use super::resource_budget::Budget;
use super::step::RunOptions;
use super::{Build, Progress};
use crate::base::event::activity;
use crate::image::{Depth, Files};
use crate::ops::compare::{self, Cause, Conditions, Difference, DifferingFile};
use crate::recipe::plan::{Action, StepId};
use crate::recipe::spec::Resources;
use crate::storage::scratch::{Scratch, make_folder};
use crate::storage::store::Output;
use crate::system::{host, resource_limits};

/// A zip file's times have no finer grain.
const CLOCK_GRAIN: Duration = Duration::from_secs(2);
/// Another file system than the scratch space's lists a folder in another order.
const MEMORY: &str = "/dev/shm";
const LEAST_MEMORY: u64 = 32 << 20;
/// Of one step, this many files are given a cause.
const MOST_CAUSES: usize = 100;

/// Removes what a `verify` that was killed has left in memory.
pub fn sweep_memory() {
    // Opening it does that. A machine may have none.
    Scratch::open(Path::new(MEMORY)).ok();
}

pub(super) fn fewer_cores() -> usize {
    (resource_limits::cpus().get() - 1).max(1)
}

impl Build<'_> {
    /// Brings every step to a result with its files, also those that no image ships.
    pub fn run_every_step(&self) -> Result<Progress> {
        self.run(&(0..self.plan.steps.len()).collect())
    }

    /// Those that make something.
    pub fn repeatable(&self) -> impl Iterator<Item = StepId> {
        (0..self.plan.steps.len()).filter(|&id| {
            !matches!(self.plan.steps[id].action, Action::Image(_) | Action::Test { .. })
        })
    }

    pub fn repeat(&self, steps: &[StepId], progress: &Progress) -> Result<Vec<Difference>> {
        self.require_hosts(steps.iter().map(|&id| &self.plan.steps[id]))?;
        if !steps.is_empty() {
            std::thread::sleep(CLOCK_GRAIN);
        }
        let budget = Budget::new(self.context.jobs.get(), resource_limits::memory());
        let mut differences = Vec::new();
        for &id in steps {
            let step = &self.plan.steps[id];
            let label = self.plan.label(id);
            self.context.fetcher.fetch_all(&self.downloads(step)?)?;
            let demand = match step.action {
                Action::Script { demand, .. } => Some(demand),
                _ => None,
            };
            let usual = budget.most_for(demand.unwrap_or_default());
            // The first run had any number up to the usual one, and all of those if memory limits it.
            let jobs = match demand.and_then(|it| it.memory_per_job) {
                Some(_) => (usual - 1).max(1),
                None => usual + 1,
            };
            let second = activity(self.context.observer, &format!("{label}, again"), || {
                self.run_again(id, progress, jobs, demand == Some(Resources::default()))
            })?;
            if second.content() != progress.output(id).content() {
                differences.push(Difference {
                    step: label,
                    files: self.compare(id, progress, &second, jobs)?,
                });
            }
        }
        Ok(differences)
    }

    fn run_again(
        &self,
        id: StepId,
        progress: &Progress,
        jobs: usize,
        is_light: bool,
    ) -> Result<Output> {
        let key = self.key(id, progress).expect("every step is done");
        let run_in = |scratch: &Scratch| {
            let work = scratch.work()?;
            let folder = work.path.join("build");
            make_folder(&folder, 0o755)?;
            self.run_step(id, key, progress, RunOptions { jobs, repeats_in: Some(&folder) })
        };
        let has_room = host::free_space(Path::new(MEMORY)) > Some(LEAST_MEMORY)
            && rustix::fs::statvfs(MEMORY)
                .is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::NOEXEC));
        let in_memory = (is_light && has_room).then(|| run_in(&Scratch::open(Path::new(MEMORY))?));
        // It may have needed more room than there is.
        in_memory.and_then(Result::ok).map_or_else(|| run_in(self.context.scratch()?), Ok)
    }

    fn compare(
        &self,
        id: StepId,
        progress: &Progress,
        second: &Output,
        jobs: usize,
    ) -> Result<Vec<DifferingFile>> {
        let root_with = |output: &Output| {
            let seen = progress.seen_by(&self.plan.steps[id]).chain([output.clone()]);
            Files::of_blobs(
                self.context.store,
                &Vec::from_iter(seen.flat_map(|it| it.blobs)),
                Depth::Glance,
            )
        };
        let builds = [&root_with(progress.output(id))?, &root_with(second)?];
        let files = compare::files(builds[0], builds[1])?;
        let conditions = Conditions {
            time: host::now().duration_since(UNIX_EPOCH)?.as_secs(),
            counts: [jobs, fewer_cores()],
        };
        let causes =
            files.iter().take(MOST_CAUSES).map(|it| Cause::of(it, &files, builds, conditions));
        let mut causes = causes.collect::<Result<Vec<_>>>()?.into_iter();
        Ok(files.into_iter().map(|file| DifferingFile { file, cause: causes.next() }).collect())
    }
}
