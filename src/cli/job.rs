use std::fmt::{self, Display};
use std::num::NonZero;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::launch::LaunchArguments;
use crate::base::diagnostic::Diagnostic;
use crate::base::event::activity;
use crate::ops::launch;
use crate::system::slurm::Allocation;

#[derive(Args)]
pub struct Job {
    /// How many nodes to ask for
    #[arg(short = 'N', long, default_value = "1")]
    nodes: NonZero<usize>,
    /// How many ranks to start on each [default: one for each GPU]
    #[arg(long, value_name = "N")]
    tasks_per_node: Option<NonZero<usize>>,
    /// What to call the job [default: the image's name]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    launch: LaunchArguments,
    #[command(flatten)]
    allocation: Allocation,
}

#[derive(Serialize)]
struct Written {
    script: String,
}

impl Job {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let request = &self.launch.request()?;
        ensure!(
            request.site.file.is_some(),
            Diagnostic::bad_input("a job needs a site")
                .hint("give `--site`; `imgbuild list` shows them, and `imgbuild doctor --write-site` writes one")
        );
        // A login node's own GPU says nothing of the others.
        let devices = Vec::from_iter(request.gpu.clone().or(request.site.target.clone()));
        let image = &self.launch.image(terminal, request.runtime, &devices, false)?;
        let job = launch::Job {
            image,
            request,
            allocation: &self.allocation,
            name: self.name.clone().unwrap_or_else(|| {
                image.name().replace(|c: char| !c.is_alphanumeric() && c != '_', "-")
            }),
            nodes: self.nodes,
            tasks_per_node: self
                .tasks_per_node
                .map(NonZero::get)
                .or(request.site.gpus_per_node)
                .unwrap_or(1)
                .max(1),
            run: (program()?, self.launch.repeat(request)?),
        };
        let script = job.script()?;
        if !request.skips_check {
            activity(&terminal.progress, "check", || job.check())?;
        }
        terminal.output.print_verbatim(&Written { script })
    }
}

/// By its path, since a job's `PATH` may be another.
fn program() -> Result<String> {
    Ok(std::env::current_exe()?.display().to_string())
}

impl Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.script)
    }
}
