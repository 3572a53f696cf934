//! Puts a script's sources into `/build`, unpacked and patched. It runs inside the sandbox.
//!
//! In the folder of an earlier build only the files that changed since are replaced, and they get the
//! present time, so that make and ninja compile only those files.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::HOME;
use crate::base::digest::Digest;
use crate::base::image_path::join;
use crate::format::tree::EPOCH;
use crate::ops::resolve::provenance::NATIVE_SOURCES;
use crate::sources::{archive, patch};
use crate::storage::sandbox::{BUILD_FOLDER, TaskError};
use crate::storage::scratch::{path_in, remove_tree, set_time};
use crate::system::host;

/// The folder of `/build` in which sources are prepared. Folders are copied there from outside.
pub const INCOMING: &str = ".incoming";
/// The exit statuses of a task whose patch does not fit, and of one whose patch is not needed.
pub const PATCH_FAILED: u8 = 3;
pub const PATCH_ALREADY_APPLIED: u8 = 4;
/// The file in the home folder that lists the sources as they were before the script ran.
const MANIFEST_FILE: &str = ".sources";
const NATIVE_EXTENSIONS: [&str; 10] =
    ["c", "cc", "cpp", "cu", "cuh", "cxx", "h", "hip", "hpp", "pyx"];

#[derive(Default, Serialize, Deserialize)]
pub struct Sources {
    pub archives: Vec<Archive>,
    pub patches: Vec<Patch>,
    /// The name of the file in [`NATIVE_SOURCES`] that lists these sources, if they are to be listed.
    pub listed_as: Option<String>,
}

/// A source that is one file.
#[derive(Serialize, Deserialize)]
pub struct Archive {
    pub file: PathBuf,
    pub file_name: String,
    pub source: String,
}

#[derive(Serialize, Deserialize)]
pub struct Patch {
    pub name: String,
    pub text: BString,
    pub source: String,
}

/// The mode and the digest of each file and link, by path.
type Manifest = BTreeMap<BString, (u32, Digest)>;

/// Whether the sources were unpacked into `build`, which was a sandbox's `/build`.
pub fn are_unpacked(build: &Path) -> bool {
    Path::new(HOME)
        .strip_prefix(BUILD_FOLDER)
        .is_ok_and(|home| build.join(home).join(MANIFEST_FILE).exists())
}

impl Sources {
    pub fn unpack(&self) -> Result<()> {
        let build = Path::new(BUILD_FOLDER);
        let manifest_path = Path::new(HOME).join(MANIFEST_FILE);
        let incoming = build.join(INCOMING);
        fs_err::create_dir_all(&incoming)?;
        for Archive { file, file_name, source } in &self.archives {
            archive::unpack(file, file_name, &incoming.join(source))?;
        }
        for Patch { name, text, source } in &self.patches {
            patch::apply(text, &incoming.join(source)).map_err(|error| {
                let is_applied = error.is::<patch::AlreadyApplied>();
                error.context(TaskError {
                    status: if is_applied { PATCH_ALREADY_APPLIED } else { PATCH_FAILED },
                    message: format!("cannot apply the patch `{name}` to `{source}`"),
                })
            })?;
        }
        let mut manifest = Manifest::new();
        add_to_manifest(&incoming, b"", &mut manifest)?;
        if let Some(name) = &self.listed_as {
            list_native_sources(name, &manifest)?;
        }
        if let Some(old) = host::read_if_present(&manifest_path)? {
            replace_changed_files(build, &incoming, &postcard::from_bytes(&old)?, &manifest)?;
        } else {
            for name in host::list(&incoming)? {
                fs_err::rename(incoming.join(&name), build.join(&name))?;
            }
        }
        remove_tree(&incoming)?;
        fs_err::write(&manifest_path, postcard::to_stdvec(&manifest)?)?;
        for path in [&manifest_path, Path::new(HOME), build] {
            set_time(path, EPOCH)?;
        }
        Ok(())
    }
}

/// Writes the digests of the C, C++ and GPU sources into the image, as `sha256sum` would.
fn list_native_sources(name: &str, manifest: &Manifest) -> Result<()> {
    let line = |(path, (mode, digest)): (&BString, &(u32, Digest))| {
        let (_source, path) = path.to_str().ok()?.split_once('/')?;
        let (_, extension) = path.rsplit_once('.')?;
        let is_file = mode & libc::S_IFMT == libc::S_IFREG;
        (is_file && NATIVE_EXTENSIONS.contains(&extension))
            .then(|| format!("{}  {path}\n", digest.hex()))
    };
    let list: String = manifest.iter().filter_map(line).collect();
    let folder = Path::new("/").join(NATIVE_SOURCES);
    if !list.is_empty() {
        fs_err::create_dir_all(&folder)?;
        fs_err::write(folder.join(name), list)?;
    }
    Ok(())
}

/// Adds `file`, or all that is under it, as `path`. It also resets the times of folders, which patching
/// has changed.
fn add_to_manifest(file: &Path, path: &[u8], manifest: &mut Manifest) -> Result<()> {
    let metadata = fs_err::symlink_metadata(file)?;
    if metadata.is_dir() {
        for name in host::list(file)? {
            add_to_manifest(&file.join(&name), &join(path, name.as_bytes()), manifest)?;
        }
        return Ok(set_time(file, EPOCH)?);
    }
    let digest = if metadata.is_file() {
        let (digest, _) = Digest::from_reader(fs_err::File::open(file)?)?;
        digest
    } else {
        Digest::from_content(std::fs::read_link(file).unwrap_or_default().as_os_str().as_bytes())
    };
    manifest.insert(path.into(), (metadata.mode(), digest));
    Ok(())
}

fn replace_changed_files(
    build: &Path,
    incoming: &Path,
    old: &Manifest,
    new: &Manifest,
) -> Result<()> {
    for path in old.keys().filter(|path| !new.contains_key(*path)) {
        // The script may have removed the file itself.
        std::fs::remove_file(path_in(build, path)).ok();
    }
    for (path, entry) in new {
        let file = path_in(build, path);
        let existing = file.symlink_metadata();
        if existing.is_ok() && old.get(path) == Some(entry) {
            continue;
        }
        if existing.is_ok_and(|metadata| metadata.is_dir()) {
            remove_tree(&file)?;
        }
        fs_err::create_dir_all(file.with_file_name(""))?;
        fs_err::rename(path_in(incoming, path), &file)?;
        if file.is_file() {
            fs_err::File::open(&file)?.file().set_modified(host::now())?;
        }
    }
    Ok(())
}
