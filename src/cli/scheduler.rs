//! The options for the batch scheduler, which `job` and `make --slurm` take.

use clap::Args;
use jiff::SignedDuration;

use crate::system::slurm::{Allocation, format_time_limit};

#[derive(Args)]
#[command(next_help_heading = "Scheduler")]
pub struct SchedulerArguments {
    /// The project to charge
    #[arg(short = 'A', long)]
    account: Option<String>,
    /// The queue, or partition
    #[arg(long, visible_alias = "partition")]
    queue: Option<String>,
    /// The time limit: `2h`, `90min`, or as the scheduler writes it
    #[arg(short, long, value_parser = time_limit)]
    time: Option<String>,
    /// Any other option of the scheduler, as in `--option=--qos=debug`; may be repeated
    #[arg(long = "option", value_name = "OPTION", allow_hyphen_values = true)]
    options: Vec<String>,
}

impl From<SchedulerArguments> for Allocation {
    fn from(SchedulerArguments { account, queue, time, options }: SchedulerArguments) -> Self {
        Self { account, queue, time, options }
    }
}

fn time_limit(text: &str) -> Result<String, &'static str> {
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || ":-".contains(c)) {
        return Ok(text.into());
    }
    let length = text.parse::<SignedDuration>().ok().and_then(|length| length.try_into().ok());
    length
        .map(format_time_limit)
        .ok_or("expected a length of time, such as `2h`, `90min` or `02:00:00`")
}
