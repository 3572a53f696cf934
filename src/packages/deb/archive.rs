//! Reads `.deb` files.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use deb822_fast::Deb822;

use crate::format::deb::with_member;

/// A `.deb` file, with the names from its control file.
pub struct Deb {
    pub file: PathBuf,
    /// The package's own name, followed by the names that it provides.
    pub names: Vec<String>,
    pub pre_depends: BTreeSet<String>,
    pub depends: BTreeSet<String>,
}

impl Deb {
    pub fn read(file: &Path) -> Result<Self> {
        Self::read_control(file).with_context(|| format!("cannot read `{}`", file.display()))
    }

    fn read_control(file: &Path) -> Result<Self> {
        let mut control = String::new();
        with_member(file, "control.tar", |mut archive| {
            for entry in archive.entries()? {
                let mut entry = entry?;
                if entry.path()?.file_name().is_some_and(|name| name == "control") {
                    entry.read_to_string(&mut control)?;
                }
            }
            Ok(())
        })?;
        let control = Deb822::from_reader(control.as_bytes())?;
        let control = control.iter().next().context("it has no control file")?;
        let names = |field| {
            let relations = control.get(field).unwrap_or_default().split([',', '|']);
            relations
                .filter_map(|relation| relation.trim().split([' ', '(', ':']).next())
                .filter(|name| !name.is_empty())
                .map(String::from)
        };
        Ok(Self {
            file: file.into(),
            names: names("Package").chain(names("Provides")).collect(),
            pre_depends: names("Pre-Depends").collect(),
            depends: names("Depends").collect(),
        })
    }

    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// Extracts the package's files into `/`, and runs none of its scripts.
    pub fn extract(&self) -> Result<()> {
        with_member(&self.file, "data.tar", |mut archive| {
            archive.set_preserve_permissions(true);
            for entry in archive.entries()? {
                let mut entry = entry?;
                // A mount point, or a link to a folder, stays as it is.
                if !Path::new("/").join(entry.path()?).is_dir() {
                    entry.unpack_in("/")?;
                }
            }
            Ok(())
        })
        .with_context(|| format!("cannot extract `{}`", self.name()))
    }
}
