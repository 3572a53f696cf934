//! Runs steps again under other conditions and compares their outputs, for `verify`.
//!
//! Each step is given what it saw the first time. So every step that differs is itself to blame, and if
//! none does, a build from nothing gives the same image.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use rustix::fs::StatVfsMountFlags;

use super::resource_budget::Budget;
use super::run_step::{RunOptions, rerun_cores};
use super::{Build, StepResults};
use crate::base::event::with_activity;
use crate::image::{Files, ScanMode};
use crate::ops::compare::{
    self, BuildConditions, Cause, DifferingFile, FileChange, InstallScripts, StepDifference,
};
use crate::recipe::plan::{Action, StepId};
use crate::recipe::spec::Resources;
use crate::storage::scratch::{Scratch, make_folder};
use crate::storage::store::Output;
use crate::system::{host, resource_limits};

/// Times in a zip file have this resolution, so a second run waits this long to get other times.
const CLOCK_RESOLUTION: Duration = Duration::from_secs(2);
/// Light scripts run again here, since another file system lists a folder in another order.
const TMPFS: &str = "/dev/shm";
const MIN_TMPFS_SPACE: u64 = 32 << 20;
/// A cause is looked for in at most this many of a step's differing files.
const MAX_CAUSES: usize = 100;

/// Removes what a killed `verify` has left in `/dev/shm`.
pub fn clean_tmpfs_scratch() {
    // Opening a scratch space cleans it. A machine may have no `/dev/shm`.
    Scratch::open(Path::new(TMPFS)).ok();
}

fn is_tmpfs_usable() -> bool {
    host::free_space(Path::new(TMPFS)).is_some_and(|free| free > MIN_TMPFS_SPACE)
        && rustix::fs::statvfs(TMPFS)
            .is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

impl Build<'_> {
    /// Runs or fetches every step, including those that no image ships. Every blob is hashed anew,
    /// since two runs on the same damaged input would agree.
    pub fn run_every_step(&self) -> Result<StepResults> {
        self.context.store.distrust_records();
        self.run(&(0..self.plan.steps.len()).collect())
    }

    /// The steps that make files, and so can be run again and compared.
    pub fn rerunnable_steps(&self) -> impl Iterator<Item = StepId> {
        (0..self.plan.steps.len()).filter(|&id| {
            !matches!(self.plan.steps[id].action, Action::Image(_) | Action::Test { .. })
        })
    }

    /// Runs `steps` again, and returns those whose output differs from the one in `progress`.
    pub fn rerun_and_compare(
        &self,
        steps: &[StepId],
        step_results: &StepResults,
    ) -> Result<Vec<StepDifference>> {
        self.require_hosts(steps.iter().map(|&id| &self.plan.steps[id]))?;
        if !steps.is_empty() {
            std::thread::sleep(CLOCK_RESOLUTION);
        }
        let budget = Budget::new(self.context.jobs.get(), resource_limits::memory());
        let mut differences = Vec::new();
        for &id in steps {
            let step = &self.plan.steps[id];
            let label = self.plan.label(id);
            self.context.fetcher.fetch_all(&self.downloads(step)?)?;
            let resources = match step.action {
                Action::Script { resources, .. } => resources,
                _ => Resources::default(),
            };
            // The second run needs another number of jobs than the first. That had at most `max_jobs`,
            // and exactly so many if memory limits the step.
            let max_jobs = budget.max_jobs(resources);
            let jobs = if resources.memory_per_job.is_some() {
                (max_jobs - 1).max(1)
            } else {
                max_jobs + 1
            };
            let is_light_script =
                matches!(step.action, Action::Script { .. }) && resources == Resources::default();
            let second = with_activity(self.context.observer, &format!("{label}, again"), || {
                self.run_again(id, step_results, jobs, is_light_script)
            })?;
            if second.content_digest() != step_results.output(id).content_digest() {
                differences.push(StepDifference {
                    step: label,
                    files: self.differing_files(id, step_results, &second, jobs)?,
                });
            }
        }
        Ok(differences)
    }

    fn run_again(
        &self,
        id: StepId,
        step_results: &StepResults,
        jobs: usize,
        is_light_script: bool,
    ) -> Result<Output> {
        let key = self.key(id, step_results).expect("every step is done");
        let run_in = |scratch: &Scratch| {
            let work = scratch.work_folder()?;
            let folder = work.path.join("build");
            make_folder(&folder, 0o755)?;
            self.run_step(id, key, step_results, RunOptions { jobs, rerun_folder: Some(&folder) })
        };
        // A failure in memory is ignored, since the script may have needed more room than there is.
        if is_light_script
            && is_tmpfs_usable()
            && let Ok(scratch) = Scratch::open(Path::new(TMPFS))
            && let Ok(output) = run_in(&scratch)
        {
            return Ok(output);
        }
        run_in(self.context.scratch()?)
    }

    fn differing_files(
        &self,
        id: StepId,
        step_results: &StepResults,
        second: &Output,
        jobs: usize,
    ) -> Result<Vec<DifferingFile>> {
        let root_with = |output: &Output| {
            let seen = step_results.lower_outputs(&self.plan.steps[id]).chain([output.clone()]);
            let blobs: Vec<_> = seen.flat_map(|output| output.blobs).collect();
            Files::from_blobs(self.context.store, &blobs, ScanMode::Lazy)
        };
        let builds = [&root_with(step_results.output(id))?, &root_with(second)?];
        let files = compare::files(builds[0], builds[1])?;
        let conditions = BuildConditions {
            time: host::now().duration_since(UNIX_EPOCH)?.as_secs(),
            job_and_core_counts: [jobs, rerun_cores()],
        };
        let causes = files
            .iter()
            .take(MAX_CAUSES)
            .map(|file| Cause::guess(file, &files, builds, conditions));
        let mut causes = causes.collect::<Result<Vec<_>>>()?.into_iter();
        let action = &self.plan.steps[id].action;
        let scripts = InstallScripts::new(action, builds[1]);
        let describe = |file: FileChange| {
            let packages = match action {
                Action::Script { .. } => BTreeSet::new(),
                _ => scripts.packages_of(file.path.as_ref(), builds[1]),
            };
            DifferingFile { file, cause: causes.next(), packages }
        };
        Ok(files.into_iter().map(describe).collect())
    }
}
