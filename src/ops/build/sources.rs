//! Puts a script's sources into `/build`, unpacked and patched. It runs inside the sandbox.
//!
//! In the folder of an earlier build only the files that changed since are replaced, and they get the
//! present time, so that make and ninja compile just those.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::sandbox_task::HOME;
use crate::base::digest::Digest;
use crate::base::image_path::join;
use crate::format::tree::EPOCH;
use crate::ops::resolve::provenance::NATIVE_SOURCES;
use crate::sources::{archive, patch};
use crate::storage::sandbox::BUILD;
use crate::storage::scratch::{at, remove_tree, set_time};
use crate::system::host;

/// The folder of `/build` in which sources are prepared. Folders are copied there from outside.
pub const INCOMING: &str = ".incoming";
/// How every message about a patch starts.
pub const PATCH_FAULT: &str = "cannot apply the patch";
/// In the home folder: what the sources were before the script touched them.
const RECORD: &str = ".sources";
const NATIVE_ENDINGS: [&str; 10] = ["c", "cc", "cpp", "cu", "cuh", "cxx", "h", "hip", "hpp", "pyx"];

#[derive(Default, Serialize, Deserialize)]
pub struct Sources {
    pub archives: Vec<Archive>,
    pub patches: Vec<Patch>,
    /// The name of their list in [`NATIVE_SOURCES`], if they get one.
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

/// The mode and the content of each file and link.
type Record = BTreeMap<BString, (u32, Digest)>;

/// Whether `build`, which a sandbox had as `/build`, got its sources.
pub fn are_placed(build: &Path) -> bool {
    Path::new(HOME).strip_prefix(BUILD).is_ok_and(|home| build.join(home).join(RECORD).exists())
}

impl Sources {
    pub fn place(&self) -> Result<()> {
        let build = Path::new(BUILD);
        let record_path = Path::new(HOME).join(RECORD);
        let incoming = build.join(INCOMING);
        fs_err::create_dir_all(&incoming)?;
        for Archive { file, file_name, source } in &self.archives {
            archive::unpack(file, file_name, &incoming.join(source))?;
        }
        for Patch { name, text, source } in &self.patches {
            patch::apply(text, &incoming.join(source))
                .with_context(|| format!("{PATCH_FAULT} `{name}` to `{source}`"))?;
        }
        let mut record = Record::new();
        describe(&incoming, b"", &mut record)?;
        self.listed_as.iter().try_for_each(|name| list_native(name, &record))?;
        match host::read_if_present(&record_path)? {
            Some(old) => update(build, &incoming, &postcard::from_bytes(&old)?, &record)?,
            None => host::list(&incoming)?
                .iter()
                .try_for_each(|it| fs_err::rename(incoming.join(it), build.join(it)))?,
        }
        remove_tree(&incoming)?;
        fs_err::write(&record_path, postcard::to_stdvec(&record)?)?;
        Ok([&record_path, Path::new(HOME), build].iter().try_for_each(|it| set_time(it, EPOCH))?)
    }
}

fn list_native(name: &str, record: &Record) -> Result<()> {
    let line = |(path, (mode, digest)): (&BString, &(u32, Digest))| {
        let (_, path) = path.to_str().ok()?.split_once('/')?;
        let is_native = NATIVE_ENDINGS.contains(&path.rsplit_once('.')?.1);
        (is_native && mode & libc::S_IFMT == libc::S_IFREG)
            .then(|| format!("{}  {path}\n", digest.hex()))
    };
    let list = String::from_iter(record.iter().filter_map(line));
    let folder = Path::new("/").join(NATIVE_SOURCES);
    if !list.is_empty() {
        fs_err::create_dir_all(&folder)?;
        fs_err::write(folder.join(name), list)?;
    }
    Ok(())
}

/// Also takes the time of patching off the folders.
fn describe(place: &Path, path: &[u8], record: &mut Record) -> Result<()> {
    let found = fs_err::symlink_metadata(place)?;
    let content = if found.is_dir() {
        for name in host::list(place)? {
            describe(&place.join(&name), &join(path, name.as_bytes()), record)?;
        }
        return Ok(set_time(place, EPOCH)?);
    } else if found.is_file() {
        Digest::of_reader(fs_err::File::open(place)?)?.0
    } else {
        Digest::of(std::fs::read_link(place).unwrap_or_default().as_os_str().as_bytes())
    };
    record.insert(path.into(), (found.mode(), content));
    Ok(())
}

fn update(build: &Path, incoming: &Path, old: &Record, new: &Record) -> Result<()> {
    for path in old.keys().filter(|path| !new.contains_key(*path)) {
        // The script may have removed it itself.
        std::fs::remove_file(at(build, path)).ok();
    }
    let is_lost = |path: &BString| at(build, path).symlink_metadata().is_err();
    for (path, _) in new.iter().filter(|(path, it)| old.get(*path) != Some(it) || is_lost(path)) {
        let place = at(build, path);
        if place.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            remove_tree(&place)?;
        }
        fs_err::create_dir_all(place.with_file_name(""))?;
        fs_err::rename(at(incoming, path), &place)?;
        if place.is_file() {
            fs_err::File::open(&place)?.file().set_modified(host::now())?;
        }
    }
    Ok(())
}
