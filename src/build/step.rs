//! Runs one step in its sandbox.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::capture::{add_finishing_files, capture};
use super::log::Log;
use super::task::{HOME, Job, Task};
use super::{Build, Progress, bytecode};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::plan::{Action, Key, Step, StepId};
use crate::sandbox::Sandbox;
use crate::scratch::remove_tree;
use crate::shell::quote_if_needed;
use crate::spec::DEFAULT_PATH;
use crate::store::Output;
use crate::tree::EPOCH;

/// What programs say when they find no network.
const NETWORK_COMPLAINTS: [&str; 5] = [
    "Could not resolve",
    "Name or service not known",
    "Network is unreachable",
    "Temporary failure",
    "unable to resolve host",
];

impl Build<'_> {
    pub(super) fn run_step(&self, id: StepId, key: Key, progress: &Progress) -> Result<Output> {
        let (step, label) = (&self.plan.steps[id], self.plan.label(id));
        if !matches!(step.action, Action::Test { .. }) {
            self.check_conflicts(id, progress)?;
        }
        let failed_path = self.failed_path(step, progress)?;
        remove_tree(&failed_path)?;
        let work = self.engine.scratch()?.work()?;
        let mut sandbox = self.sandbox(step, progress, &work.path)?;
        // As under Apptainer.
        sandbox.is_read_only = matches!(step.action, Action::Test { .. });
        let task = self.stage(step, &mut sandbox)?;

        let log_path = self.engine.store.log_path(&format!("{}-{}.log", step.layer, key.0.short()));
        let mut log = Log::create(&log_path, &label, self.engine.observer)?;
        let mut run =
            |task| match sandbox.run(&self.job(task), &self.environment(step), &mut log)? {
                0 => anyhow::Ok(()),
                status => {
                    work.move_to(&failed_path)?;
                    Err(self.failure(id, status, &log.tail(), &log_path).into())
                }
            };
        run(task)?;
        if matches!(step.action, Action::Test { .. }) {
            return Ok(Output::default());
        }

        let blobs: Vec<_> = progress.seen_by(step).flat_map(|output| output.blobs).collect();
        let before = self.engine.store.stack(&blobs)?.tree;
        let packaged = !matches!(step.action, Action::Script { .. });
        if matches!(step.action, Action::Finish { .. }) {
            add_finishing_files(&sandbox.upper(), &before, &self.variant_of(step).record)?;
        } else if let Some(sources) = bytecode::Work::find(&sandbox.upper(), &before, packaged)? {
            run(Task::Bytecode(sources))?;
        }
        capture(self.engine, step, &sandbox.upper(), &before)
            .with_context(|| format!("in `{label}`"))
    }

    /// A sandbox in `folder` whose root is what `step` sees.
    pub(super) fn sandbox(
        &self,
        step: &Step,
        progress: &Progress,
        folder: &Path,
    ) -> Result<Sandbox> {
        let mut lowers = Vec::new();
        for part in progress.seen_by(step).flat_map(|output| output.parts()) {
            let tree = self.engine.scratch()?.tree(self.engine.store, &part, None)?;
            // Overlayfs takes a folder once, and only its highest place matters.
            lowers.retain(|lower| *lower != tree);
            lowers.push(tree);
        }
        Sandbox::new(folder, &lowers)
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

    /// All of a step's variables. Nothing comes from the host.
    pub(super) fn environment(&self, step: &Step) -> BTreeMap<String, String> {
        let (epoch, jobs) = (EPOCH.to_string(), self.engine.jobs.to_string());
        let fixed = [
            ("DEBIAN_FRONTEND", "noninteractive"),
            ("HOME", HOME),
            ("LANG", "C.UTF-8"),
            // Otherwise nvcc writes the names of its temporary files, with a process id, into its output.
            ("NVCC_APPEND_FLAGS", "--objdir-as-tempdir"),
            ("PATH", DEFAULT_PATH),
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

    fn failure(&self, id: StepId, status: i32, tail: &str, log: &Path) -> Diagnostic {
        let step = &self.plan.steps[id];
        let mut shell = format!("imgbuild shell {}", self.naming.shell_arguments);
        if !matches!(step.action, Action::Test { .. } | Action::Finish { .. }) {
            shell = format!("{shell} {}", step.layer);
        }
        if let Some(target) = &self.variant_of(step).variant.target {
            shell = format!("{shell} --gpu {}", quote_if_needed(&target.to_string()));
        }
        let mut failure = Diagnostic::failure(format!(
            "`{}` failed with exit status {status}",
            self.plan.label(id)
        ))
        .quote(tail);
        if NETWORK_COMPLAINTS.iter().any(|complaint| tail.contains(complaint)) {
            failure = failure
                .hint("steps have no network; declare what it downloads under `[sources.NAME]`");
        }
        if status == 128 + libc::SIGKILL {
            failure =
                failure.hint("it was killed, most likely for lack of memory; try fewer `--jobs`");
        }
        failure
            .hint(format!("the whole log is at {}", log.display()))
            .hint(format!("to look around, run: {shell}"))
    }
}
