//! The Python packages that conda installs: finds them in a conda package, and removes them from
//! the prefix when a wheel replaces them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::installed::{Distribution, Distributions, distribution_owning};
use crate::packages::conda;
use crate::recipe::lock::Package;
use crate::recipe::spec::CONDA_PREFIX;
use crate::storage::scratch::remove_tree;
use crate::system::host;

/// conda's record of an installed package.
#[derive(Deserialize)]
struct PrefixRecord {
    #[serde(default)]
    files: Vec<String>,
}

/// Returns the Python packages in the conda package `package`, whose content is in `file`. Only
/// the package's files tell what pip would call them.
pub fn distributions_in(package: &Package, file: &Path) -> Result<Distributions> {
    conda::Archive::new(package, file)
        .and_then(|archive| read_distributions(&archive))
        .with_context(|| format!("cannot read `{}`", package.file_name()))
}

fn read_distributions(archive: &conda::Archive<'_>) -> Result<Distributions> {
    let paths = archive.paths()?;
    let distributions: Distributions = paths
        .iter()
        .filter_map(|path| distribution_owning(path))
        .map(|distribution| (distribution.name.clone(), distribution))
        .collect();
    let wanted: BTreeSet<_> = distributions
        .values()
        .flat_map(Distribution::metadata_files)
        .filter(|path| paths.contains(path))
        .collect();
    let contents = archive.read_files(&wanted)?;
    distributions
        .into_iter()
        .map(|(name, distribution)| {
            Ok((name, distribution.with_metadata(|path| Ok(contents.get(path).cloned()))?))
        })
        .collect()
}

/// Removes the packages that pip knows as `names` from conda's prefix. It runs inside the sandbox.
/// A conda package that also has a native library keeps its files outside `site-packages`.
pub fn uninstall(names: &BTreeSet<String>) -> Result<()> {
    let prefix = Path::new(CONDA_PREFIX);
    let meta = prefix.join(conda::META_FOLDER);
    for record in host::list(&meta)?.into_iter().map(|name| meta.join(name)) {
        if record.extension().is_none_or(|extension| extension != "json") {
            continue;
        }
        let PrefixRecord { files } = serde_json::from_slice(&fs_err::read(&record)?)?;
        let provided: BTreeSet<_> = files
            .iter()
            .filter_map(|path| distribution_owning(path))
            .map(|distribution| distribution.name)
            .collect();
        if provided.is_empty() || !provided.is_subset(names) {
            continue;
        }
        let is_python = |path: &str| path.contains("/site-packages/");
        let has_library = files.iter().any(|path| path.starts_with("lib/") && !is_python(path));
        remove_files(prefix, files.iter().filter(|path| !has_library || is_python(path)))?;
        if !has_library {
            fs_err::remove_file(record)?;
        }
    }
    Ok(())
}

/// Removes the files at `paths`, their bytecode, and the folders that are then empty.
fn remove_files<'a>(prefix: &Path, paths: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut folders = BTreeSet::new();
    for file in paths.map(|path| prefix.join(path)) {
        host::remove_if_present(&file)?;
        let parents = file
            .ancestors()
            .skip(1)
            .take_while(|folder| *folder != prefix && !folder.ends_with("site-packages"));
        folders.extend(parents.map(Path::to_owned));
        remove_bytecode(&file)?;
    }
    for folder in folders.iter().rev() {
        if host::list(folder)?.iter().all(|name| name == "__pycache__") {
            remove_tree(folder)?;
        }
    }
    Ok(())
}

fn remove_bytecode(source: &Path) -> Result<()> {
    let Some(module) = source.file_name().and_then(|name| name.to_str()?.strip_suffix(".py"))
    else {
        return Ok(());
    };
    let cache = source.with_file_name("__pycache__");
    let prefix = format!("{module}.cpython-");
    for name in host::list(&cache)? {
        if name.as_encoded_bytes().starts_with(prefix.as_bytes()) {
            fs_err::remove_file(cache.join(name))?;
        }
    }
    Ok(())
}
