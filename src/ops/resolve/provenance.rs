//! The provenance that an image carries: enough to build it again, and its bill of materials.

use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail};

use crate::base::credentials;
use crate::base::diagnostic::Diagnostic;
use crate::format::sbom;
use crate::recipe::lock::Lock;
use crate::recipe::spec::{Key, SourceAddress, Variant};
use crate::sources::file_set::FileSet;
use crate::sources::path::PathSource;
use crate::system::project::{self, FoundSpec};

/// The folder of an image that has its provenance.
pub const FOLDER: &str = "usr/share/imgbuild";
/// The folder inside [`FOLDER`] that has the project.
pub const RECIPES: &str = "recipe";
/// A layer that supplies a Python package lists here, under its own name, the C, C++ and GPU
/// sources that it compiled. The lines are those of `sha256sum`.
pub const NATIVE_SOURCES: &str = "usr/share/imgbuild-sources";

/// Returns the files of a project that has just what `variant` uses. Only the `path` sources that
/// lie among the recipes are included, such as patches, so that a user's checkout is never
/// published.
pub fn project_files(found: &FoundSpec, variant: &Variant, lock: &Lock) -> Result<FileSet> {
    let mut files = FileSet::default();
    // The order is reversed because a spec may extend the catalogue's spec of its own name.
    for file in variant.files.iter().rev() {
        let path = found.project.carried_path(file.location())?;
        files.insert_bytes(path.as_os_str().as_bytes(), file.text());
    }
    // The lock also has what packages say of themselves, such as the addresses that they require.
    let lock = lock.to_string();
    if let Some(line) = lock.lines().find(|line| credentials::are_in(line)) {
        bail!(
            Diagnostic::bad_input("the lock would hold a password or a token")
                .quote(&credentials::masked(line))
                .hint("remove it from the package that names it, and put it in `~/.netrc`")
        );
    }
    files.insert_bytes(found.spec_in_project().with_extension("lock").as_os_str().as_bytes(), lock);
    for layer in &variant.layers {
        for repo in layer.repos.values() {
            if let Key::File(key) = &repo.value.key
                && let Some((path, bytes)) =
                    found.project.recipe_relative_path(key).zip(project::read(key)?)
            {
                files.insert_bytes(path.as_os_str().as_bytes(), bytes);
            }
        }
        for (_, source) in layer.sources() {
            if let SourceAddress::Path { location, selection, .. } = &source.value
                && let Some(path) = found.project.carried_source_path(source, location)
            {
                PathSource::read(source, location, selection)?.add_to(&mut files, &path);
            }
        }
    }
    Ok(files)
}

/// Returns all the files that go into [`FOLDER`].
pub fn files(found: &FoundSpec, variant: &Variant, lock: &Lock) -> Result<FileSet> {
    let mut files = FileSet::default();
    files.insert_under(RECIPES, &project_files(found, variant, lock)?);
    files.insert_bytes(
        &sbom::PATH[FOLDER.len() + 1..],
        sbom::spdx(&found.spec.name, variant, lock)?,
    );
    Ok(files)
}
