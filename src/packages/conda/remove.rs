//! Takes out of the prefix the packages that a wheel is about to replace. It runs inside the sandbox.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::META_FOLDER;
use crate::packages::pypi::installed::distribution_in;
use crate::recipe::spec::CONDA_PREFIX;
use crate::storage::scratch::remove_tree;
use crate::system::host;

#[derive(Deserialize)]
struct Record {
    #[serde(default)]
    files: Vec<String>,
}

/// `names` are as pip knows them. A package that holds more, such as a library, keeps the rest.
pub fn remove_python_packages(names: &BTreeSet<String>) -> Result<()> {
    let prefix = Path::new(CONDA_PREFIX);
    let meta = prefix.join(META_FOLDER);
    for record in host::list(&meta)?.into_iter().map(|name| meta.join(name)) {
        if record.extension().is_none_or(|ending| ending != "json") {
            continue;
        }
        let Record { files } = serde_json::from_slice(&fs_err::read(&record)?)?;
        let held: BTreeSet<_> =
            files.iter().filter_map(|path| distribution_in(path)).map(|found| found.name).collect();
        if held.is_empty() || !held.is_subset(names) {
            continue;
        }
        let is_library =
            |path: &&String| path.starts_with("lib/") && !path.contains("/site-packages/");
        let has_library = files.iter().any(|path| is_library(&path));
        let removed = files.iter().filter(|path| !has_library || path.contains("/site-packages/"));
        let mut folders = BTreeSet::new();
        for file in removed.map(|path| prefix.join(path)) {
            host::remove_if_present(&file)?;
            let inside = file
                .ancestors()
                .skip(1)
                .take_while(|folder| *folder != prefix && !folder.ends_with("site-packages"));
            folders.extend(inside.map(Path::to_owned));
            remove_bytecode(&file)?;
        }
        for folder in folders.iter().rev() {
            if host::list(folder)?.iter().all(|name| name == "__pycache__") {
                remove_tree(folder)?;
            }
        }
        if !has_library {
            fs_err::remove_file(record)?;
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
    let start = format!("{module}.cpython-");
    for name in host::list(&cache)?
        .iter()
        .filter(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
    {
        fs_err::remove_file(cache.join(name))?;
    }
    Ok(())
}
