//! The arguments and the output of `bundle`.

use std::fmt::{self, Display};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::Terminal;
use super::arguments::SpecArguments;
use super::output::{count, size};
use crate::ops;
use crate::ops::bundle::{BundleRequest, BundleResult};

#[derive(Args)]
pub struct Bundle {
    #[command(flatten)]
    spec: SpecArguments,
    /// The file to write [default: NAME.bundle]
    #[arg(short, long = "output", value_name = "FILE")]
    out: Option<PathBuf>,
}

impl Bundle {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let request = BundleRequest { build: self.spec.into_request()?, path: self.out };
        terminal.output.print(&ops::bundle(&terminal.context(), &request)?)
    }
}

impl Display for BundleResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}  {}  {}", self.path, count(self.blobs, "blob"), size(self.size))
    }
}
