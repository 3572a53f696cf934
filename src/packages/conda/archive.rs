//! Reads conda packages without installing them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rattler_conda_types::package::{CondaArchiveType, PackageFile, PathsJson};
use rattler_package_streaming::{read, seek};

use crate::recipe::lock::Package;

/// A `.conda` or `.tar.bz2` file.
pub struct Archive<'a> {
    file: &'a Path,
    kind: CondaArchiveType,
}

impl<'a> Archive<'a> {
    /// `file` has the content of `package`, under any name.
    pub fn new(package: &Package, file: &'a Path) -> Result<Self> {
        let kind =
            CondaArchiveType::try_from(package.file_name()).context("it is no conda package")?;
        Ok(Self { file, kind })
    }

    /// Returns the paths that the package installs, relative to the prefix.
    pub fn paths(&self) -> Result<BTreeSet<String>> {
        let file = fs_err::File::open(self.file)?;
        let json = seek::read_package_file_content(file, self.kind, "info/paths.json")?;
        let entries = PathsJson::from_reader(json.as_slice())?.paths;
        Ok(entries.iter().map(|entry| entry.relative_path.to_string_lossy().into()).collect())
    }

    /// Returns the content of each of the `wanted` files, by its path.
    pub fn read_files(&self, wanted: &BTreeSet<String>) -> Result<BTreeMap<String, Vec<u8>>> {
        if wanted.is_empty() {
            return Ok(BTreeMap::new());
        }
        let file = fs_err::File::open(self.file)?;
        match self.kind {
            CondaArchiveType::Conda => read_members(seek::stream_conda_content(file)?, wanted),
            CondaArchiveType::TarBz2 => read_members(read::stream_tar_bz2(file), wanted),
        }
    }
}

fn read_members(
    mut archive: tar::Archive<impl Read>,
    wanted: &BTreeSet<String>,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut contents = BTreeMap::new();
    for member in archive.entries()? {
        let mut member = member?;
        let path = member.path()?.to_string_lossy().into_owned();
        if wanted.contains(&path) {
            member.read_to_end(contents.entry(path).or_default())?;
        }
        if contents.len() == wanted.len() {
            break;
        }
    }
    Ok(contents)
}

/// Extracts `.conda` files into one folder. That is enough for programs that find their own prefix.
pub fn extract_all_into(files: impl IntoIterator<Item = PathBuf>, folder: &Path) -> Result<()> {
    for file in files {
        read::extract_conda_via_streaming(fs_err::File::open(file)?, folder)?;
    }
    Ok(())
}
