use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::Path;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::DEFAULT_OUT;
use super::output::count;
use crate::atomic;
use crate::lock::Ecosystem;
use crate::project::FoundSpec;
use crate::resolve::{LockFile, Policy, Selection, resolve};

#[derive(Args)]
pub struct Lock {
    /// A spec's name, or a path to one
    spec: String,
    /// Move to the newest versions: of everything, or of these packages and sources, or of the `base` image
    #[arg(long, value_name = "NAME", num_args = 0..)]
    update: Option<Vec<String>>,
    /// Fail instead of using the network
    #[arg(long)]
    offline: bool,
}

#[derive(Serialize)]
struct Locked {
    path: String,
    changed: bool,
    deb: usize,
    conda: usize,
    sources: usize,
}

impl Lock {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let found = FoundSpec::find(&self.spec)?;
        let policy = self.update.as_deref().map_or(Policy::AsNeeded, Policy::Update);
        let resolved = terminal.with_engine(None, self.offline, |engine| {
            resolve(
                engine,
                &found,
                &Selection::default(),
                policy,
                (Path::new(DEFAULT_OUT), &found.spec.name),
            )
        })?;
        let LockFile { path, lock, changed } = &resolved.files[0];
        atomic::write(path, lock.to_string().as_bytes())?;
        let packages = |ecosystem| lock.packages(ecosystem).collect::<BTreeSet<_>>().len();
        terminal.output.print(&Locked {
            path: path.display().to_string(),
            changed: *changed,
            deb: packages(Ecosystem::Deb),
            conda: packages(Ecosystem::Conda),
            sources: lock.sources.len(),
        })
    }
}

impl Display for Locked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (deb, conda) = (count(self.deb, "Debian package"), count(self.conda, "conda package"));
        let state = if self.changed { "" } else { " (no change)" };
        writeln!(f, "{}: {deb}, {conda}, {}{state}", self.path, count(self.sources, "source"))
    }
}
