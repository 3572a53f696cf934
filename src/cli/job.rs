//! The arguments and the output of `job`.

use std::fmt::{self, Display};
use std::num::NonZero;

use anyhow::Result;
use clap::Args;

use super::Terminal;
use super::run::RunArguments;
use super::scheduler::SchedulerArguments;
use crate::ops;
use crate::ops::job::{JobRequest, JobResult};

#[derive(Args)]
pub struct Job {
    /// How many nodes to ask for
    #[arg(short = 'N', long, default_value = "1")]
    nodes: NonZero<usize>,
    /// How many ranks to start on each node [default: one for each GPU]
    #[arg(long, value_name = "N")]
    tasks_per_node: Option<NonZero<usize>>,
    /// What to call the job [default: the image's name]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    launch: RunArguments,
    #[command(flatten)]
    scheduler: SchedulerArguments,
}

impl Job {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let request = JobRequest {
            run: self.launch.into_request()?,
            name: self.name,
            nodes: self.nodes,
            tasks_per_node: self.tasks_per_node,
            allocation: self.scheduler.into(),
        };
        terminal.output.print_verbatim(&ops::job(&terminal.context(), &request)?)
    }
}

impl Display for JobResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.script)
    }
}
