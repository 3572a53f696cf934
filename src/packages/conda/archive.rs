//! Looks into conda packages without installing them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rattler_conda_types::package::{CondaArchiveType, PackageFile, PathsJson};
use rattler_package_streaming::{read, seek};

use crate::packages::pypi::installed::{Distribution, Distributions, distribution_in};
use crate::recipe::lock::Package;

/// The Python packages in `package`, which lies in `file`. Only its files tell what pip would call them.
pub fn distributions_in(package: &Package, file: &Path) -> Result<Distributions> {
    let read = || {
        let kind =
            CondaArchiveType::try_from(package.file_name()).context("it is no conda package")?;
        let json =
            seek::read_package_file_content(fs_err::File::open(file)?, kind, "info/paths.json")?;
        let paths = PathsJson::from_reader(json.as_slice())?.paths;
        let paths: BTreeSet<String> =
            paths.iter().map(|entry| entry.relative_path.to_string_lossy().into()).collect();
        let found: Distributions = paths
            .iter()
            .filter_map(|path| distribution_in(path))
            .map(|found| (found.name.clone(), found))
            .collect();
        let wanted: BTreeSet<_> = found
            .values()
            .flat_map(Distribution::records)
            .filter(|path| paths.contains(path))
            .collect();
        let records = match kind {
            _ if wanted.is_empty() => BTreeMap::new(),
            CondaArchiveType::Conda => {
                contents(seek::stream_conda_content(fs_err::File::open(file)?)?, &wanted)?
            }
            CondaArchiveType::TarBz2 => {
                contents(read::stream_tar_bz2(fs_err::File::open(file)?), &wanted)?
            }
        };
        let whole = |(name, found): (String, Distribution)| {
            Ok((name, found.with_records(|path| Ok(records.get(path).cloned()))?))
        };
        found.into_iter().map(whole).collect::<Result<_>>()
    };
    read().with_context(|| format!("cannot read `{}`", package.file_name()))
}

fn contents(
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
pub fn extract_together(files: impl IntoIterator<Item = PathBuf>, folder: &Path) -> Result<()> {
    for file in files {
        read::extract_conda_via_streaming(fs_err::File::open(file)?, folder)?;
    }
    Ok(())
}
