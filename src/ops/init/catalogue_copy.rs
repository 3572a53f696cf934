//! Copies a site or a layer from the built-in catalogue into the project, so that it can be edited.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use include_dir::DirEntry;

use super::write_all;
use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::{File, Location, Recipe};
use crate::system::project::{self, LAYERS, Project, SITES};

/// Copies a site of the catalogue. Returns the paths that were written.
pub fn copy_site(name: &str) -> Result<Vec<PathBuf>> {
    write_all([read_from_catalogue("site", SITES, name)?].into())
}

/// Copies a layer of the catalogue, with the files that it names. Returns the paths that were written.
pub fn copy_layer(name: &str) -> Result<Vec<PathBuf>> {
    let (path, bytes) = read_from_catalogue("layer", LAYERS, name)?;
    let recipe = Recipe::parse_layer(&File::new(Location::Catalogue(path.clone()), &bytes)?)?;
    let mut files = BTreeMap::new();
    for location in recipe.named_files() {
        let Location::Catalogue(path) = location else { continue };
        if let Some(entry) = project::catalogue_entry(&path) {
            collect_files(entry, &path, &mut files);
        }
    }
    // Layers share signing keys, so an identical file that is already there is no conflict.
    files.retain(|path, bytes| std::fs::read(path).ok().as_ref() != Some(bytes));
    files.insert(path, bytes);
    write_all(files)
}

fn read_from_catalogue(kind: &str, folder: &str, name: &str) -> Result<(PathBuf, Vec<u8>)> {
    let path = Path::new(folder).join(format!("{name}.toml"));
    let Some(bytes) = project::read(&Location::Catalogue(path.clone()))? else {
        let known = Project::current().names(folder)?;
        bail!(Diagnostic::unknown(&format!("{kind} of the catalogue"), name, known));
    };
    Ok((path, bytes))
}

fn collect_files(entry: &DirEntry<'static>, path: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) {
    if let Some(file) = entry.as_file() {
        files.insert(path.into(), file.contents().into());
    }
    for child in entry.children() {
        collect_files(child, &path.join(child.path().file_name().unwrap_or_default()), files);
    }
}
