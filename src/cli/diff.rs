//! The arguments and the output of `diff`.

use std::cmp::Reverse;
use std::fmt::{self, Display};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::arguments::{OutputFolder, parse_target};
use super::output::{changes, count, size, table};
use super::{Terminal, exit_status};
use crate::ops;
use crate::ops::diff::{DiffRequest, DiffResult};

/// How many files are shown without `--all`.
const MAX_FILES: usize = 40;

#[derive(Args)]
pub struct Diff {
    /// A .sif file, an OCI layout, an image reference, or the name of a spec that was made
    from: String,
    /// The image to compare it with
    to: String,
    /// Which variant, where there are several
    #[arg(long, value_name = "TARGET")]
    gpu: Option<String>,
    #[command(flatten)]
    folder: OutputFolder,
    /// List every file, and not only those whose size changed most
    #[arg(long)]
    all: bool,
    /// Exit with 1 if the images differ
    #[arg(long)]
    exit_code: bool,
}

impl Diff {
    pub fn run(self, terminal: &Terminal) -> Result<ExitCode> {
        let target = parse_target(self.gpu.as_deref())?;
        let request = DiffRequest { from: self.from, to: self.to, target, out: self.folder.out };
        let result = &ops::diff(&terminal.context(), &request)?;
        let max_files = if self.all { usize::MAX } else { MAX_FILES };
        terminal.output.print(&DiffView { result, max_files })?;
        Ok(exit_status::from_verdict(result.is_empty() || !self.exit_code))
    }
}

#[derive(Serialize)]
#[serde(transparent)]
struct DiffView<'a> {
    result: &'a DiffResult,
    #[serde(skip)]
    max_files: usize,
}

impl Display for DiffView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DiffResult { from, to, packages, settings, files } = self.result;
        let mut shown: Vec<_> = files.iter().collect();
        shown.sort_by_key(|file| Reverse(file.from_size.abs_diff(file.to_size)));
        shown.truncate(self.max_files);
        shown.sort_by_key(|file| &file.path);
        let rows = shown.iter().map(|file| {
            [
                file.change.to_string(),
                format!("/{}", file.path),
                growth(file.from_size, file.to_size),
            ]
        });
        for section in [changes(packages), changes(settings), table(rows)] {
            if !section.is_empty() {
                writeln!(f, "{section}")?;
            }
        }

        let packages = count(packages.len(), "package");
        let settings = count(settings.len(), "setting");
        let paths = count(files.len(), "path");
        let hidden = if shown.len() < files.len() { "; `--all` lists them" } else { "" };
        writeln!(f, "{packages}, {settings} and {paths} differ{hidden}")?;
        let sizes = [("size", from.size, to.size), ("unpacked", from.unpacked, to.unpacked)];
        f.write_str(&table(sizes.map(|(name, from, to)| {
            [name.into(), format!("{} -> {}", size(from), size(to)), growth(from, to)]
        })))
    }
}

fn growth(from: u64, to: u64) -> String {
    let sign = if to > from { '+' } else { '-' };
    if from == to { String::new() } else { format!("{sign}{}", size(from.abs_diff(to))) }
}
