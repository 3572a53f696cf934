//! Looks into conda packages without installing them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rattler_conda_types::package::{CondaArchiveType, PackageFile, PathsJson};
use rattler_package_streaming::{read, seek};

use crate::lock::Package;

/// The paths that `package`, which lies in `file`, would install.
pub fn paths_in(package: &Package, file: &Path) -> Result<Vec<String>> {
    let read = || {
        let kind =
            CondaArchiveType::try_from(package.file_name()).context("it is no conda package")?;
        let json =
            seek::read_package_file_content(fs_err::File::open(file)?, kind, "info/paths.json")?;
        let paths = PathsJson::from_reader(json.as_slice())?.paths;
        anyhow::Ok(paths.iter().map(|it| it.relative_path.to_string_lossy().into()).collect())
    };
    read().with_context(|| format!("cannot read `{}`", package.file_name()))
}

/// Extracts `.conda` files into one folder. That is enough for programs that find their own prefix.
pub fn extract_together(files: impl IntoIterator<Item = PathBuf>, folder: &Path) -> Result<()> {
    for file in files {
        read::extract_conda_via_streaming(fs_err::File::open(file)?, folder)?;
    }
    Ok(())
}
