use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::{DEFAULT_OUT, SpecArguments};
use super::output::{count, size};
use crate::ops::bundle;

#[derive(Args)]
pub struct Bundle {
    #[command(flatten)]
    spec: SpecArguments,
    /// The file to write [default: NAME.bundle]
    #[arg(short, long = "output", value_name = "FILE")]
    out: Option<PathBuf>,
}

#[derive(Serialize)]
struct Bundled {
    path: String,
    size: u64,
    blobs: usize,
}

impl Bundle {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let bundled =
            self.spec.open(terminal, Path::new(DEFAULT_OUT), |invocation, resolved| {
                resolved.save(invocation.context)?;
                let path = self
                    .out
                    .clone()
                    .unwrap_or_else(|| format!("{}.bundle", invocation.order.name).into());
                let blobs = bundle::write(
                    invocation.context,
                    invocation.found,
                    &resolved.variants,
                    invocation.order.clone(),
                    &path,
                )?;
                Ok(Bundled {
                    size: fs_err::metadata(&path)?.len(),
                    path: path.display().to_string(),
                    blobs,
                })
            })?;
        terminal.output.print(&bundled)
    }
}

impl Display for Bundled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}  {}  {}", self.path, count(self.blobs, "blob"), size(self.size))
    }
}
