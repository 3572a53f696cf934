//! Runs a program inside the sandbox, where its output goes to the step's log.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs `command` to its end, and fails unless it succeeds.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run `{program}`"))?;
    ensure!(status.success(), "`{program}` failed with {status}");
    Ok(())
}
