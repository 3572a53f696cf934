//! Compares the packages of two images. It reads the records of dpkg, conda and pip, so the images may
//! come from any tool.

use bstr::ByteSlice;
use deb822_fast::Deb822;

use crate::base::image_path::split;
use crate::image::Files;
use crate::packages::deb::{self, STATUS_PATH};
use crate::packages::pypi::installed::distribution_at;
use crate::recipe::lock::{Change, Versions};
use crate::recipe::spec::Ecosystem;

pub fn packages(old: &Files, new: &Files) -> Vec<Change> {
    installed(new).changes_since(&installed(old))
}

fn installed(files: &Files) -> Versions {
    let mut versions = Versions::default();
    if let Ok(status) = Deb822::from_reader(files.read_or_empty(STATUS_PATH).as_slice()) {
        for (name, version) in deb::installed_packages(&status) {
            versions.add(Ecosystem::Deb.name(), &name, version, String::new());
        }
    }
    for (path, _) in files.tree.walk() {
        let (folder, name) = split(&path);
        let name = name.to_str_lossy();
        if let Some((name, version)) = distribution_at(&path) {
            versions.add(Ecosystem::Pypi.name(), &name, version, String::new());
        } else if split(folder).1 == "conda-meta"
            && let Some(stem) = name.strip_suffix(".json")
            && let [build, version, name] = stem.rsplitn(3, '-').collect::<Vec<_>>()[..]
        {
            let file = format!("{version}-{build}");
            versions.add(Ecosystem::Conda.name(), name, version.into(), file);
        }
    }
    versions
}
