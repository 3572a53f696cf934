use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::Path;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::DEFAULT_OUT;
use super::output::{changes, count};
use crate::ops::resolve::{LockFile, Policy, resolve};
use crate::recipe::lock::Change;
use crate::recipe::spec::{Ecosystem, Selection};
use crate::system::atomic_file;
use crate::system::project::FoundSpec;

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
    pypi: usize,
    sources: usize,
    changes: Vec<Change>,
}

impl Lock {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let found = FoundSpec::find(&self.spec)?;
        let policy = self.update.as_deref().map_or(Policy::AsNeeded, Policy::Update);
        let mut resolved = terminal.with_engine(None, self.offline, |context| {
            resolve(
                context,
                &found,
                &Selection::default(),
                policy,
                (Path::new(DEFAULT_OUT), &found.spec.name),
                &|locked, layer, known| crate::ops::build::probe(context, locked, layer, known),
            )
        })?;
        let LockFile { path, lock, changed, changes } = resolved.files.remove(0);
        atomic_file::write(&path, lock.to_string().as_bytes())?;
        let packages = |ecosystem| lock.packages(ecosystem).collect::<BTreeSet<_>>().len();
        terminal.output.print(&Locked {
            path: path.display().to_string(),
            changed,
            changes,
            pypi: packages(Ecosystem::Pypi),
            deb: packages(Ecosystem::Deb),
            conda: packages(Ecosystem::Conda),
            sources: lock.sources.len(),
        })
    }
}

impl Display for Locked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&changes(&self.changes))?;
        let kinds = [
            (self.deb, "Debian package"),
            (self.conda, "conda package"),
            (self.pypi, "wheel"),
            (self.sources, "source"),
        ];
        let state = if self.changed { "" } else { " (no change)" };
        writeln!(
            f,
            "{}: {}{state}",
            self.path,
            kinds.map(|(number, noun)| count(number, noun)).join(", ")
        )
    }
}
