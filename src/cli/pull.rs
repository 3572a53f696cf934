//! The arguments and the output of `pull`.

use std::fmt::{self, Display};
use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::Terminal;
use super::arguments::{TargetArguments, ThinArgument};
use super::output::size;
use crate::ops;
use crate::ops::export::FileFormat;
use crate::ops::pull::{PullRequest, PullResult};

#[derive(Args)]
pub struct Pull {
    /// docker://…, oras://…, oci:…, oci-archive:…, docker-archive:…, or `NAME[:TAG]` in the `registry` that is set
    image: String,
    #[command(flatten)]
    target: TargetArguments,
    #[command(flatten)]
    thin: ThinArgument,
    /// The file to write, or a folder for it [default: NAME_TAG-TARGET.sif, without the parts that do not apply]
    #[arg(short, long = "output", value_name = "FILE")]
    out: Option<PathBuf>,
    /// What to write [default: by the file's ending, or else sif]
    #[arg(long)]
    format: Option<Format>,
    /// How many threads to use [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// Refuse an image that this public key has not signed
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// For Apptainer
    Sif,
    /// For enroot and pyxis
    Sqsh,
}

impl Pull {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let request = PullRequest {
            image: self.image,
            target: self.target.into_request()?,
            thin: self.thin.thin.unwrap_or_default(),
            out: self.out,
            form: self.format.map(|format| match format {
                Format::Sif => FileFormat::Sif,
                Format::Sqsh => FileFormat::Sqsh,
            }),
            jobs: self.jobs,
            key: self.key,
        };
        terminal.output.print(&ops::pull(&terminal.context(), &request)?)
    }
}

impl Display for PullResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}  {}  {}", self.path, self.digest, size(self.size))
    }
}
