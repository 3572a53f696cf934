use anyhow::Result;
use clap::Args;

use super::Terminal;
use super::launch::LaunchArguments;
use crate::ops::launch;

#[derive(Args)]
pub struct Run {
    /// Print the runtime's command, and start nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    launch: LaunchArguments,
}

impl Run {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let request = self.launch.request()?;
        let gpus = launch::Gpus::find(&request);
        let image = self.launch.image(terminal, request.runtime, &gpus.kinds, true)?;
        let invocation = launch::prepare(&image, &request, &gpus, &terminal.progress)?;
        if self.dry_run {
            terminal.output.print_verbatim(&invocation)
        } else {
            Err(invocation.exec())
        }
    }
}
