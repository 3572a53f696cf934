//! Runs one step in its sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::capture::{add_finishing_files, capture};
use super::failure_hints::source_failure;
use super::log::Log;
use super::sandbox_task::{HOME, Job, Task};
use super::{Build, Progress, bytecode};
use crate::base::digest::Digest;
use crate::base::parallel::{both, side_by_side};
use crate::format::tree::EPOCH;
use crate::recipe::plan::{Action, Key, Step, StepId};
use crate::recipe::spec::DEFAULT_PATH;
use crate::storage::sandbox::Sandbox;
use crate::storage::scratch::remove_tree;
use crate::storage::store::Output;

/// Each tree's files are spread over all cores. This many hide the part of that work which cannot be.
const TREES_AT_ONCE: usize = 4;

/// How a step is run. None of it may change the output.
#[derive(Clone, Copy)]
pub struct RunOptions<'a> {
    pub jobs: usize,
    /// If it is run again to be compared: an empty folder for its `/build`.
    pub repeats_in: Option<&'a Path>,
}

impl Build<'_> {
    pub(super) fn run_step(
        &self,
        id: StepId,
        key: Key,
        progress: &Progress,
        RunOptions { jobs, repeats_in }: RunOptions<'_>,
    ) -> Result<Output> {
        let step = &self.plan.steps[id];
        let label = self.plan.label(id);
        let lowers = self.lowers(step, progress)?;
        if !matches!(step.action, Action::Test { .. }) {
            self.check_conflicts(id, progress)?;
        }
        let failed_path = self.failed_path(step, progress)?;
        remove_tree(&failed_path)?;
        let work = self.context.scratch()?.work()?;
        let build_folder = match repeats_in {
            Some(folder) => {
                fs_err::os::unix::fs::symlink(folder, work.path.join("build"))?;
                None
            }
            None => self.link_build_folder(id, progress, &work.path)?,
        };
        let is_resumed = build_folder.as_ref().is_some_and(|it| it.is_resumed)
            || step.sees.iter().any(|&seen| progress.output(seen).is_resumed);
        let mut sandbox = Sandbox::new(&work.path, &lowers)?;
        // As under Apptainer.
        sandbox.is_read_only = matches!(step.action, Action::Test { .. });
        sandbox.unusual_cores = repeats_in.map(|_| super::repeat::fewer_cores());
        let tasks = self.stage(step, &mut sandbox)?;

        let log_path =
            self.context.store.log_path(&format!("{}-{}.log", step.layer, key.0.short()));
        let mut log =
            Log::new(self.context.store.start_log(&log_path)?, &label, self.context.observer);
        let env = match step.action {
            Action::Test { .. } => {
                self.activated(&environment(step, jobs), &step.sees, progress)?
            }
            _ => environment(step, jobs),
        };
        let mut run = |task: Task| {
            let is_placing = matches!(task, Task::Sources(_));
            let status = sandbox.run(&self.job(task), &env, &mut log)?;
            if status == 0 {
                return anyhow::Ok(());
            } else if is_placing {
                bail!(source_failure(&label, &log.tail()));
            }
            work.move_to(&failed_path)?;
            bail!(self.script_failure(id, status, &log.tail(), &log_path))
        };
        let run_tasks = || tasks.into_iter().try_for_each(&mut run);
        if matches!(step.action, Action::Test { .. }) {
            return run_tasks().map(|()| Output { is_resumed, ..Output::default() });
        }

        let blobs: Vec<_> = progress.seen_by(step).flat_map(|output| output.blobs).collect();
        let (ran, before) = both(run_tasks, || self.context.store.hashed_stack(&blobs));
        let before = ran.and(before)?.tree;
        let packaged = !matches!(step.action, Action::Script { .. });
        if matches!(step.action, Action::Finish { .. }) {
            add_finishing_files(&sandbox.upper(), &before, &self.variant_of(step).record)?;
        } else if let Some(sources) = bytecode::Work::find(&sandbox.upper(), &before, packaged)? {
            run(Task::Bytecode(sources))?;
        }
        let layer = self.variant_of(step).variant.layers.iter().find(|it| it.name == step.layer);
        let output = capture(self.context, step, layer, &sandbox.upper(), &before);
        Ok(Output { is_resumed, ..output.with_context(|| format!("in `{label}`"))? })
    }

    /// The folders that form the root of `step`, lowest first. They are unpacked if need be.
    pub(super) fn lowers(&self, step: &Step, progress: &Progress) -> Result<Vec<PathBuf>> {
        let mut parts = Vec::from_iter(progress.seen_by(step).flat_map(|output| output.parts()));
        let scratch = self.context.scratch()?;
        let mut lowers = Vec::new();
        for tree in parts.iter().map(|part| scratch.tree_path(part)) {
            // Overlayfs takes a folder once, and only its highest place matters.
            lowers.retain(|lower| *lower != tree);
            lowers.push(tree);
        }
        parts.sort_by_key(|part| std::cmp::Reverse(part.size()));
        side_by_side(parts.len(), self.context.jobs.get().min(TREES_AT_ONCE), |number| {
            scratch.unpack(self.context.store, &parts[number], None)
        })?;
        Ok(lowers)
    }

    /// Where a failure of `step` is kept. The script is no part of the name: it is about to be edited.
    pub(super) fn failed_path(&self, step: &Step, progress: &Progress) -> Result<PathBuf> {
        let contents: Vec<_> =
            step.sees.iter().map(|&seen| progress.output(seen).content()).collect();
        let identity = Digest::of_value(&(&self.naming.identity, &step.name, &step.env, contents));
        Ok(self.context.scratch()?.failed_path(identity))
    }

    pub(super) fn job(&self, task: Task) -> Job {
        Job { threads: self.context.jobs, task }
    }
}

/// All of a step's variables. Nothing comes from the host.
pub fn environment(step: &Step, jobs: usize) -> BTreeMap<String, String> {
    let epoch = EPOCH.to_string();
    let jobs = jobs.to_string();
    let fixed = [
        ("DEBIAN_FRONTEND", "noninteractive"),
        ("HOME", HOME),
        ("LANG", "C.UTF-8"),
        // Otherwise nvcc writes the names of its temporary files, with a process id, into its output.
        ("NVCC_APPEND_FLAGS", "--objdir-as-tempdir"),
        ("PATH", DEFAULT_PATH),
        // pip would otherwise wait for an index that it cannot reach.
        ("PIP_NO_INDEX", "1"),
        ("PIP_ROOT_USER_ACTION", "ignore"),
        ("PYTHONDONTWRITEBYTECODE", "1"),
        ("PYTHONHASHSEED", "0"),
        ("SOURCE_DATE_EPOCH", &epoch),
        ("TZ", "UTC"),
        ("USER", "root"),
        ("CMAKE_BUILD_PARALLEL_LEVEL", &jobs),
        ("JOBS", &jobs),
        ("MAX_JOBS", &jobs),
    ];
    fixed
        .map(|(name, value)| (name.into(), value.into()))
        .into_iter()
        .chain(step.env.clone())
        .collect()
}
