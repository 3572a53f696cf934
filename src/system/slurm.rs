//! Slurm's own commands: to size, submit, watch and cancel jobs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::Site;
use crate::system::host;

const ENDED: [&str; 9] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
];

pub type JobId = u64;

/// What a user tells the scheduler about any job.
#[derive(clap::Args)]
#[command(next_help_heading = "Scheduler")]
pub struct Allocation {
    /// The project to charge
    #[arg(short = 'A', long)]
    pub account: Option<String>,
    /// The queue, or partition
    #[arg(long, visible_alias = "partition")]
    pub queue: Option<String>,
    /// The time limit: `2h`, `90min`, or as the scheduler writes it
    #[arg(short, long, value_parser = time_limit)]
    pub time: Option<String>,
    /// Any other option of the scheduler, as in `--option=--qos=debug`; may be repeated
    #[arg(long = "option", value_name = "OPTION", allow_hyphen_values = true)]
    pub options: Vec<String>,
}

fn time_limit(text: &str) -> Result<String, &'static str> {
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || ":-".contains(c)) {
        return Ok(text.into());
    }
    let length = text.parse::<jiff::SignedDuration>().ok().and_then(|it| it.try_into().ok());
    length.map(clock).ok_or("expected a length of time, such as `2h`, `90min` or `02:00:00`")
}

/// `HH:MM:SS`, which Slurm and PBS both read.
pub fn clock(length: Duration) -> String {
    let seconds = length.as_secs();
    format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

impl Allocation {
    pub fn queue<'a>(&'a self, site: &'a Site) -> Option<&'a String> {
        self.queue.as_ref().or(site.job.queue.as_ref())
    }

    /// For sbatch, where the last of two options wins.
    pub fn options(&self, site: &Site) -> Vec<String> {
        let known = [
            ("account", self.account.as_ref()),
            ("partition", self.queue(site)),
            ("time", self.time.as_ref()),
        ];
        let known =
            known.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        known.chain(site.job.options.iter().chain(&self.options).cloned()).collect()
    }

    /// The cores and the bytes of the queue's smallest node, so that any of its nodes will do.
    pub fn node(&self, site: &Site) -> Result<(usize, u64)> {
        let queue = self.queue(site);
        let listing = run("sinfo", &["--all", "--noheader", "--exact", "--format=%P %c %m"], "")?;
        let size = |line: &str| {
            let [name, cpus, mebibytes] = line.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let is_it =
                |queue: &String| queue.split(',').any(|it| it == name.trim_end_matches('*'));
            queue.map_or(name.ends_with('*'), is_it).then_some(())?;
            Some((cpus.parse().ok()?, mebibytes.parse::<u64>().ok()? << 20))
        };
        listing.lines().filter_map(size).min().with_context(|| {
            let names = listing.lines().filter_map(|line| line.split([' ', '*']).next());
            Diagnostic::unknown("queue", queue.map_or("the default", |it| it), names)
                .hint("name one with `--queue`")
        })
    }
}

pub struct State {
    pub name: String,
    /// In Slurm's words, such as `RUNNING` or `TIMEOUT`.
    pub state: String,
}

impl State {
    pub fn is_alive(&self) -> bool {
        !ENDED.contains(&&*self.state)
    }
}

pub fn submit(options: &[String], script: &str) -> Result<JobId> {
    let options =
        Vec::from_iter(["--parsable"].into_iter().chain(options.iter().map(String::as_str)));
    let answer = run("sbatch", &options, script)?;
    let id = answer.lines().last().and_then(|line| line.split(';').next()?.parse().ok());
    id.with_context(|| format!("cannot understand sbatch's answer `{}`", answer.trim()))
}

/// This user's jobs. Slurm forgets one a few minutes after its end.
pub fn jobs() -> Result<BTreeMap<JobId, State>> {
    let listing =
        run("squeue", &["--me", "--all", "--noheader", "--states=all", "--format=%i %T %j"], "")?;
    let job = |line: &str| {
        let [id, state, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
        Some((id.parse().ok()?, State { name: name.into(), state: state.into() }))
    };
    Ok(listing.lines().filter_map(job).collect())
}

pub fn cancel(jobs: &[JobId]) -> Result<()> {
    let ids = Vec::from_iter(jobs.iter().map(ToString::to_string));
    if ids.is_empty() {
        Ok(())
    } else {
        run("scancel", &Vec::from_iter(ids.iter().map(String::as_str)), "").map(drop)
    }
}

fn run(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    // These would hide jobs and queues.
    let is_filter = |name: &OsString| {
        ["SINFO_", "SQUEUE_", "SCANCEL_"]
            .iter()
            .any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
    };
    host::variables().map(|it| it.0).filter(is_filter).fold(&mut command, Command::env_remove);
    // In a group of its own, so that Ctrl-C cannot lose the id of a job that was just submitted.
    command
        .args(arguments)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(
                Diagnostic::failure(format!("this machine has no `{program}`"))
                    .hint("use `--slurm` on a login node of a cluster with Slurm")
            )
        }
        child => child.with_context(|| format!("cannot run `{program}`"))?,
    };
    // One that refuses its options reads nothing, and says why below.
    child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        Diagnostic::failure(format!("`{program}` failed"))
            .quote(&String::from_utf8_lossy(&output.stderr))
            .hint("`--account`, `--queue`, `--time` and `--option` reach sbatch")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
