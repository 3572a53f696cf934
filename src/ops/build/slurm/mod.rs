//! `make --slurm`: the missing steps run as Slurm's jobs, which meet in the store.
//!
//! All is downloaded first, so a job needs no network. A job is imgbuild itself, which makes the same plan
//! and runs a part of it. What counts in the end is what the store holds, not what Slurm says.

mod batches;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bstr::ByteSlice;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::Build;
use super::cache_lookup::CacheLookup;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::Event;
use crate::base::shell_quoting::{quote, words};
use crate::recipe::plan::{Definition, StepId};
use crate::recipe::spec::Site;
use crate::system::slurm::{self, Allocation, JobId};
use batches::{Batch, Size, batches};

const TICK: Duration = Duration::from_millis(100);
/// Slurm's controller serves a whole cluster, so it is asked less often as time goes by.
const POLLS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));
const QUOTED_LINES: usize = 30;

pub struct Cluster<'a> {
    pub site: &'a Site,
    pub allocation: &'a Allocation,
    /// The most cores that a job may ask for.
    pub cpus: Option<usize>,
    /// The words after `imgbuild make` that give this plan with no network.
    pub arguments: Vec<String>,
}

struct Submitted {
    id: JobId,
    batch: Batch,
    log: PathBuf,
    /// How much of its log has been shown.
    shown: usize,
    state: String,
    is_alive: bool,
}

impl Build<'_> {
    /// Equal for equal plans.
    fn fingerprint(&self) -> String {
        let steps = self.plan.steps.iter().map(|step| (Definition::of(step), &step.sees));
        Digest::of_value(&Vec::from_iter(steps)).short()
    }

    /// Does one job's share. `part` is `FINGERPRINT:STEP,STEP`.
    pub fn run_part(&self, part: &str) -> Result<()> {
        let steps = part.strip_prefix(&format!("{}:", self.fingerprint()));
        let step = |text: &str| text.parse().ok().filter(|&id: &StepId| id < self.plan.steps.len());
        let Some(goals) = steps.and_then(|steps| steps.split(',').map(step).collect()) else {
            bail!(
                Diagnostic::failure(
                    "the recipes or their sources changed while this job was in the queue"
                )
                .hint("run `imgbuild make --slurm` again; finished steps are kept")
            );
        };
        self.run(&goals).map(drop)
    }

    /// Brings every step to a result on the cluster. Returns those that had none.
    pub fn run_on_slurm(&self, cluster: &Cluster<'_>) -> Result<BTreeSet<StepId>> {
        let CacheLookup { progress, mut needed } = self.gather(&self.goals())?;
        needed.retain(|&id| progress.get(id).is_none());
        if needed.is_empty() {
            return Ok(needed);
        }
        let node = cluster.allocation.node(cluster.site)?;
        let steps = || needed.iter().map(|&id| &self.plan.steps[id]);
        self.require_hosts(steps())?;
        for step in steps() {
            self.context.fetcher.fetch_all(&self.downloads(step)?)?;
        }

        // A hang-up leaves the jobs running, and the same command takes them up again.
        let is_stopped = Arc::new(AtomicBool::new(false));
        let is_over = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register_conditional_default(signal, is_over.clone())?;
            signal_hook::flag::register(signal, is_stopped.clone())?;
        }
        let mut jobs = Vec::new();
        let submitted = self.submit(batches(&self.plan, &needed), cluster, node, &mut jobs);
        if submitted.is_ok() {
            self.follow(&mut jobs, &is_stopped);
        }
        is_over.store(true, Ordering::Relaxed);
        if is_stopped.load(Ordering::Relaxed) {
            slurm::cancel(&Vec::from_iter(jobs.iter().filter(|it| it.is_alive).map(|it| it.id)))?;
            bail!(
                Diagnostic::failure("interrupted, and the jobs are cancelled")
                    .hint("finished steps are kept")
            );
        } else if submitted.is_err() && !jobs.is_empty() {
            self.context.observer.notify(Event::Warning(
                "the jobs above go on, and the same command takes them up again",
            ));
        }
        submitted?;

        let CacheLookup { progress, needed: still_needed } = self.lookup(&self.goals())?;
        let is_missing = |id: &StepId| still_needed.contains(id) && progress.get(*id).is_none();
        match jobs.iter().find(|job| job.batch.goals.iter().any(is_missing)) {
            Some(job) => bail!(job.failure()),
            None => Ok(needed),
        }
    }

    fn submit(
        &self,
        batches: Vec<Batch>,
        cluster: &Cluster<'_>,
        (node_cpus, node_memory): (usize, u64),
        jobs: &mut Vec<Submitted>,
    ) -> Result<()> {
        let queued = slurm::jobs()?;
        let cpus = [Some(node_cpus), cluster.cpus, cluster.site.job.cpus_per_node]
            .into_iter()
            .flatten()
            .min();
        for batch in batches {
            let steps = Vec::from_iter(batch.goals.iter().map(ToString::to_string)).join(",");
            let part = format!("{}:{steps}", self.fingerprint());
            // Steps drop out of a batch as they finish, and its label stays.
            let identity = (&self.context.config.store, self.fingerprint(), &batch.label);
            let name = format!("imgbuild-{}", Digest::of_value(&identity).short());
            let log = self.context.store.log_path(&format!("{name}.log"));
            let Size { cpus, memory, time } = batch.size(cpus.unwrap_or(1), node_memory);

            let earlier = queued
                .iter()
                .find(|(_, it)| it.name == name && it.is_alive() && it.state != "COMPLETING");
            let (id, news) = if let Some((&id, _)) = earlier {
                (id, "is there already".into())
            } else {
                let mut options = vec![
                    format!("--job-name={name}"),
                    format!("--cpus-per-task={cpus}"),
                    format!("--mem={}M", memory.div_ceil(1 << 20)),
                    format!("--time={}", slurm::clock(time)),
                ];
                options.extend(
                    ["--nodes=1", "--output=/dev/null", "--kill-on-invalid-dep=yes"]
                        .map(String::from),
                );
                let after = batch.after.iter().map(|&it| format!(":{}", jobs[it].id));
                options.extend(
                    after.reduce(|a, b| a + &b).map(|ids| format!("--dependency=afterok{ids}")),
                );
                options.extend(cluster.allocation.options(cluster.site));
                fs_err::write(&log, "")?;
                let id = slurm::submit(&options, &self.job_script(cluster, &part, &log)?)?;
                (id, format!("asks for {cpus} cores and {}", bytesize::ByteSize(memory)))
            };
            self.context
                .observer
                .notify(Event::Note(&format!("Job {id}, for `{}`, {news}", batch.label)));
            jobs.push(Submitted {
                id,
                batch,
                log,
                shown: 0,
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
        Ok(script + &format!("exec {program} make {} --part {part}\n", words(&cluster.arguments)))
    }

    /// Shows the jobs' logs until all have ended. Those that do not wait for a failed one go on.
    fn follow(&self, jobs: &mut [Submitted], is_stopped: &AtomicBool) {
        let start = Instant::now();
        let mut asked = Instant::now();
        while jobs.iter().any(|job| job.is_alive) && !is_stopped.load(Ordering::Relaxed) {
            std::thread::sleep(TICK);
            if asked.elapsed() < (start.elapsed() / 20).clamp(POLLS.0, POLLS.1) {
                continue;
            }
            asked = Instant::now();
            // A controller that is busy or restarting is no reason to give up hours of work.
            let states = slurm::jobs()
                .inspect_err(|it| self.context.observer.notify(Event::Warning(&format!("{it:#}"))));
            let Ok(states) = states else { continue };
            for job in jobs.iter_mut().filter(|job| job.is_alive) {
                let state = states.get(&job.id);
                job.is_alive = state.is_some_and(slurm::State::is_alive);
                job.state = state.map_or("FORGOTTEN".into(), |it| it.state.clone());
                let log = std::fs::read(&job.log).unwrap_or_default();
                let new = log.get(job.shown..).unwrap_or_default();
                for line in new.lines_with_terminator().filter(|line| line.ends_with(b"\n")) {
                    job.shown += line.len();
                    self.context.observer.notify(Event::Note(&format!(
                        "[{}] {}",
                        job.id,
                        line.trim_end().as_bstr()
                    )));
                }
            }
        }
    }
}

impl Submitted {
    fn failure(&self) -> Diagnostic {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let lines = Vec::from_iter(log.lines());
        let remedy = match &*self.state {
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
        .quote(&lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n"))
        .hint(remedy)
    }
}
