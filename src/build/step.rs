//! Runs one step in its sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::capture::{add_finishing_files, capture};
use super::failure::source_failure;
use super::log::Log;
use super::task::{HOME, Job, Task};
use super::{Build, Progress, bytecode};
use crate::digest::Digest;
use crate::plan::{Action, Key, Step, StepId};
use crate::sandbox::Sandbox;
use crate::scratch::remove_tree;
use crate::slots::{both, side_by_side};
use crate::spec::DEFAULT_PATH;
use crate::store::Output;
use crate::tree::EPOCH;

/// Each tree's files are spread over all cores. This many hide the part of that work which cannot be.
const TREES_AT_ONCE: usize = 4;

/// How a step is run. None of it may change the output.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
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
        Turn { jobs, repeats_in }: Turn<'_>,
    ) -> Result<Output> {
        let (step, label) = (&self.plan.steps[id], self.plan.label(id));
        let lowers = self.lowers(step, progress)?;
        if !matches!(step.action, Action::Test { .. }) {
            self.check_conflicts(id, progress)?;
        }
        let failed_path = self.failed_path(step, progress)?;
        remove_tree(&failed_path)?;
        let work = self.engine.scratch()?.work()?;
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

        let log_path = self.engine.store.log_path(&format!("{}-{}.log", step.layer, key.0.short()));
        let mut log =
            Log::new(self.engine.store.start_log(&log_path)?, &label, self.engine.observer);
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
        let (ran, before) = both(run_tasks, || self.engine.store.hashed_stack(&blobs));
        let before = ran.and(before)?.tree;
        let packaged = !matches!(step.action, Action::Script { .. });
        if matches!(step.action, Action::Finish { .. }) {
            add_finishing_files(&sandbox.upper(), &before, &self.variant_of(step).record)?;
        } else if let Some(sources) = bytecode::Work::find(&sandbox.upper(), &before, packaged)? {
            run(Task::Bytecode(sources))?;
        }
        let layer = self.variant_of(step).variant.layers.iter().find(|it| it.name == step.layer);
        let output = capture(self.engine, step, layer, &sandbox.upper(), &before);
        Ok(Output { is_resumed, ..output.with_context(|| format!("in `{label}`"))? })
    }

    /// The folders that form the root of `step`, lowest first. They are unpacked if need be.
    pub(super) fn lowers(&self, step: &Step, progress: &Progress) -> Result<Vec<PathBuf>> {
        let mut parts = Vec::from_iter(progress.seen_by(step).flat_map(|output| output.parts()));
        let (scratch, mut lowers) = (self.engine.scratch()?, Vec::new());
        for tree in parts.iter().map(|part| scratch.tree_path(part)) {
            // Overlayfs takes a folder once, and only its highest place matters.
            lowers.retain(|lower| *lower != tree);
            lowers.push(tree);
        }
        parts.sort_by_key(|part| std::cmp::Reverse(part.size()));
        side_by_side(parts.len(), self.engine.jobs.get().min(TREES_AT_ONCE), |number| {
            scratch.unpack(self.engine.store, &parts[number], None)
        })?;
        Ok(lowers)
    }

    /// Where a failure of `step` is kept. The script is no part of the name: it is about to be edited.
    pub(super) fn failed_path(&self, step: &Step, progress: &Progress) -> Result<PathBuf> {
        let contents: Vec<_> =
            step.sees.iter().map(|&seen| progress.output(seen).content()).collect();
        let identity = Digest::of_value(&(&self.naming.identity, &step.name, &step.env, contents));
        Ok(self.engine.scratch()?.failed_path(identity))
    }

    pub(super) fn job(&self, task: Task) -> Job {
        Job { threads: self.engine.jobs, task }
    }
}

/// All of a step's variables. Nothing comes from the host.
pub fn environment(step: &Step, jobs: usize) -> BTreeMap<String, String> {
    let (epoch, jobs) = (EPOCH.to_string(), jobs.to_string());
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
