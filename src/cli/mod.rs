//! The command line. Results go to standard output, and all else to standard error.

mod arguments;
mod inspect;
mod list;
mod lock;
mod make;
mod output;
mod plan;
mod progress;
mod report;
mod shell;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use output::Output;
use progress::Progress;

/// Builds reproducible OCI and Apptainer images for GPU clusters, with no root and no daemon
#[derive(Parser)]
#[command(name = "imgbuild", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Print no progress
    #[arg(short, long, global = true)]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Build and test a spec's images
    Make(make::Make),
    /// Choose a spec's packages, and write its lock
    Lock(lock::Lock),
    /// Show a spec's steps, which are cached, and why the others will run
    Plan(plan::Plan),
    /// Open a shell in a layer's sandbox, or in the finished image
    Shell(shell::Shell),
    /// List the specs and layers of this project and of the catalogue
    List,
    /// Describe an image
    Inspect(inspect::Inspect),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let (output, progress) = (&Output { json: cli.json }, &Progress::new(cli.quiet));
    let result = match cli.command {
        Command::Make(command) => command.run(output, progress),
        Command::Lock(command) => command.run(output, progress),
        Command::Plan(command) => command.run(output, progress),
        Command::List => list::run(output),
        Command::Inspect(command) => command.run(output),
        Command::Shell(command) => {
            return command.run(progress).unwrap_or_else(|it| report::report(&it));
        }
    };
    result.map_or_else(|error| report::report(&error), |()| ExitCode::SUCCESS)
}
