//! Runs the missing steps as Slurm jobs that share the store, for `make --slurm`.
//!
//! Everything is downloaded first, so a job needs no network. A job is imgbuild itself, which makes the
//! same plan and runs a part of it. Success is decided by what the store holds, not by what Slurm says.

mod batches;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bstr::ByteSlice;
use bytesize::ByteSize;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::Build;
use super::cache_lookup::CacheLookup;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Event, Observer};
use crate::base::shell_quoting::{join_quoted, quote};
use crate::recipe::plan::{Definition, StepId};
use crate::recipe::spec::Site;
use crate::system::slurm::{self, Allocation, JobId};
use batches::{Batch, JobSize, batches};

/// How often the wait for jobs checks whether it was interrupted.
const TICK: Duration = Duration::from_millis(100);
/// Slurm's controller serves a whole cluster, so it is polled less often as time goes by.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);
const QUOTED_LOG_LINES: usize = 30;

pub struct Cluster<'a> {
    pub site: &'a Site,
    pub allocation: &'a Allocation,
    /// The most cores that a job may ask for.
    pub cpus: Option<usize>,
    /// The words after `imgbuild make` that give this plan with no network.
    pub arguments: Vec<String>,
}

struct SubmittedJob {
    id: JobId,
    batch: Batch,
    log: PathBuf,
    /// How much of the log has been shown.
    shown_bytes: usize,
    state: String,
    is_alive: bool,
}

impl Build<'_> {
    /// A short digest that is equal for equal plans.
    fn fingerprint(&self) -> String {
        let steps: Vec<_> =
            self.plan.steps.iter().map(|step| (Definition::new(step), &step.sees)).collect();
        Digest::from_value(&steps).short()
    }

    /// Writes the value of `--part`, which is `FINGERPRINT:STEP,STEP`.
    fn format_part(&self, goals: &BTreeSet<StepId>) -> String {
        let ids: Vec<_> = goals.iter().map(ToString::to_string).collect();
        format!("{}:{}", self.fingerprint(), ids.join(","))
    }

    /// Reads the value of `--part`. Returns `None` if it was written for another plan.
    fn parse_part(&self, part: &str) -> Option<BTreeSet<StepId>> {
        let ids = part.strip_prefix(&format!("{}:", self.fingerprint()))?;
        ids.split(',').map(|id| id.parse().ok().filter(|&id| id < self.plan.steps.len())).collect()
    }

    /// Runs the steps of one Slurm job. `part` is the value of `--part`.
    pub fn run_slurm_job(&self, part: &str) -> Result<()> {
        let Some(goals) = self.parse_part(part) else {
            bail!(
                Diagnostic::failure(
                    "the recipes or their sources changed while this job was in the queue"
                )
                .hint("run `imgbuild make --slurm` again; finished steps are kept")
            );
        };
        self.run(&goals)?;
        Ok(())
    }

    /// Runs on the cluster every needed step that has no result, and returns those steps.
    pub fn run_on_slurm(&self, cluster: &Cluster<'_>) -> Result<BTreeSet<StepId>> {
        let CacheLookup { progress, mut needed } = self.look_up_and_fetch(&self.goals())?;
        needed.retain(|&id| progress.get(id).is_none());
        if needed.is_empty() {
            return Ok(needed);
        }
        let (node_cpus, node_memory) = cluster.allocation.smallest_node(cluster.site)?;
        let steps = || needed.iter().map(|&id| &self.plan.steps[id]);
        self.require_hosts(steps())?;
        for step in steps() {
            self.context.fetcher.fetch_all(&self.downloads(step)?)?;
        }

        // A hang-up leaves the jobs running, and the same command attaches to them again.
        let is_interrupted = Arc::new(AtomicBool::new(false));
        let is_done_waiting = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, is_done_waiting.clone())?;
            signal_hook::flag::register(signal, is_interrupted.clone())?;
        }
        let mut jobs = Vec::new();
        let batches = batches(&self.plan, &needed);
        let submitted = self.submit(batches, cluster, node_cpus, node_memory, &mut jobs);
        if submitted.is_ok() {
            self.wait_for_jobs(&mut jobs, &is_interrupted);
        }
        is_done_waiting.store(true, Ordering::Relaxed);
        if is_interrupted.load(Ordering::Relaxed) {
            let alive: Vec<_> = jobs.iter().filter(|job| job.is_alive).map(|job| job.id).collect();
            slurm::cancel(&alive)?;
            bail!(
                Diagnostic::failure("interrupted, and the jobs are cancelled")
                    .hint("finished steps are kept")
            );
        }
        if submitted.is_err() && !jobs.is_empty() {
            self.context.observer.notify(Event::Warning(
                "the jobs above go on, and the same command takes them up again",
            ));
        }
        submitted?;

        let CacheLookup { progress, needed: still_needed } = self.look_up(&self.goals())?;
        let is_missing = |id: &StepId| still_needed.contains(id) && progress.get(*id).is_none();
        match jobs.iter().find(|job| job.batch.goals.iter().any(is_missing)) {
            Some(job) => bail!(job.failure()),
            None => Ok(needed),
        }
    }

    /// Submits a job for each batch that has none in the queue. `jobs` keeps those that were submitted
    /// before an error.
    fn submit(
        &self,
        batches: Vec<Batch>,
        cluster: &Cluster<'_>,
        node_cpus: usize,
        node_memory: u64,
        jobs: &mut Vec<SubmittedJob>,
    ) -> Result<()> {
        let queued = slurm::jobs()?;
        let cpu_limits = cluster.cpus.into_iter().chain(cluster.site.job.cpus_per_node);
        let max_cpus = cpu_limits.fold(node_cpus, usize::min);
        for batch in batches {
            // The name uses the label, which stays the same while steps finish and leave the batch.
            let identity = (&self.context.config.store, self.fingerprint(), &batch.label);
            let name = format!("imgbuild-{}", Digest::from_value(&identity).short());
            let log = self.context.store.log_path(&format!("{name}.log"));

            let existing = queued
                .iter()
                .find(|(_, job)| job.name == name && job.is_alive() && job.state != "COMPLETING");
            let (id, status) = if let Some((&id, _)) = existing {
                (id, "is there already".into())
            } else {
                let size = batch.size(max_cpus, node_memory);
                let dependencies: Vec<_> =
                    batch.dependencies.iter().map(|&index| jobs[index].id).collect();
                let mut options = sbatch_options(&name, &size, &dependencies);
                options.extend(cluster.allocation.options(cluster.site));
                fs_err::write(&log, "")?;
                let script = self.job_script(cluster, &self.format_part(&batch.goals), &log)?;
                let id = slurm::submit(&options, &script)?;
                (id, format!("asks for {} cores and {}", size.cpus, ByteSize(size.memory)))
            };
            let note = format!("Job {id}, for `{}`, {status}", batch.label);
            self.context.observer.notify(Event::Note(&note));
            jobs.push(SubmittedJob {
                id,
                batch,
                log,
                shown_bytes: 0,
                state: "PENDING".into(),
                is_alive: true,
            });
        }
        Ok(())
    }

    fn job_script(&self, cluster: &Cluster<'_>, part: &str, log: &Path) -> Result<String> {
        let quoted = |path: &Path| quote(&path.to_string_lossy());
        let mut script = format!("#!/bin/sh\nexec >> {} 2>&1\n", quoted(log));
        writeln!(script, "cd {} || exit", quoted(&std::env::current_dir()?))?;
        writeln!(script, "export IMGBUILD_STORE={}", quoted(&self.context.config.store))?;
        if let Some(scratch) = &cluster.site.scratch {
            writeln!(script, "[ -d \"{scratch}\" ] && export IMGBUILD_SCRATCH=\"{scratch}\"")?;
        }
        let program = quoted(&std::env::current_exe()?);
        writeln!(script, "exec {program} make {} --part {part}", join_quoted(&cluster.arguments))?;
        Ok(script)
    }

    /// Shows the jobs' logs until all jobs have ended. A failure ends only the jobs that depend on it.
    fn wait_for_jobs(&self, jobs: &mut [SubmittedJob], is_interrupted: &AtomicBool) {
        let observer = self.context.observer;
        let start = Instant::now();
        let mut last_poll = Instant::now();
        while jobs.iter().any(|job| job.is_alive) && !is_interrupted.load(Ordering::Relaxed) {
            std::thread::sleep(TICK);
            let interval = (start.elapsed() / 20).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
            if last_poll.elapsed() < interval {
                continue;
            }
            last_poll = Instant::now();
            let states = match slurm::jobs() {
                Ok(states) => states,
                // A controller that is busy or restarting is no reason to give up hours of work.
                Err(error) => {
                    observer.notify(Event::Warning(&format!("{error:#}")));
                    continue;
                }
            };
            for job in jobs.iter_mut().filter(|job| job.is_alive) {
                let listed = states.get(&job.id);
                job.is_alive = listed.is_some_and(slurm::JobStatus::is_alive);
                job.state = listed.map_or("FORGOTTEN".into(), |listed| listed.state.clone());
                job.show_new_log_lines(observer);
            }
        }
    }
}

fn sbatch_options(name: &str, size: &JobSize, dependencies: &[JobId]) -> Vec<String> {
    let mut options = vec![
        format!("--job-name={name}"),
        format!("--cpus-per-task={}", size.cpus),
        format!("--mem={}M", size.memory.div_ceil(1 << 20)),
        format!("--time={}", slurm::format_time_limit(size.time)),
        "--nodes=1".into(),
        "--output=/dev/null".into(),
        "--kill-on-invalid-dep=yes".into(),
    ];
    if !dependencies.is_empty() {
        let ids: Vec<_> = dependencies.iter().map(ToString::to_string).collect();
        options.push(format!("--dependency=afterok:{}", ids.join(":")));
    }
    options
}

impl SubmittedJob {
    fn show_new_log_lines(&mut self, observer: &dyn Observer) {
        let log = std::fs::read(&self.log).unwrap_or_default();
        let unseen = log.get(self.shown_bytes..).unwrap_or_default();
        for line in unseen.lines_with_terminator().filter(|line| line.ends_with(b"\n")) {
            self.shown_bytes += line.len();
            observer.notify(Event::Note(&format!("[{}] {}", self.id, line.trim_end().as_bstr())));
        }
    }

    fn failure(&self) -> Diagnostic {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let hint = match self.state.as_str() {
            "TIMEOUT" => "run the same command again, with a longer `--time` if one step needs it",
            "OUT_OF_MEMORY" => "raise the layer's `memory_per_job`",
            "COMPLETED" => "the store must lie on a file system that all nodes share",
            "FAILED" if lines.is_empty() => {
                "imgbuild and its store must lie on a file system that all nodes share"
            }
            _ => "the same command runs only what is still missing",
        };
        Diagnostic::failure(format!(
            "job {}, for `{}`, ended as {}",
            self.id, self.batch.label, self.state
        ))
        .quote(&lines[lines.len().saturating_sub(QUOTED_LOG_LINES)..].join("\n"))
        .hint(hint)
    }
}
