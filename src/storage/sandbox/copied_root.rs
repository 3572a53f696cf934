//! The fallback without overlayfs: the root is a copy of the lower folders. What a task changes is
//! written to the upper folder afterwards, so the rest of imgbuild sees no difference.
//!
//! This runs inside the user namespace, where file modes restrict nothing. Paths are relative to the
//! sandbox's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::{CWD, FileType, Mode};
use serde::{Deserialize, Serialize};

use crate::format::tree::Meta;
use crate::storage::scratch::{make_folder, make_whiteout, remove_tree, set_meta, set_time};
use crate::system::host;

/// The file that describes the copy as it was made. It exists once the copy is complete.
pub const STAMPS: &str = "stamps";

/// The state of a file, or of a folder and all that is in it, when it was copied.
#[derive(Default, Serialize, Deserialize)]
struct Stamp {
    state: FileState,
    children: BTreeMap<OsString, Self>,
}

/// No task can change a file and keep both its inode and its ctime.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
struct FileState {
    inode: u64,
    /// Seconds and nanoseconds.
    ctime: (i64, i64),
}

fn state(metadata: &Metadata) -> FileState {
    FileState { inode: metadata.ino(), ctime: (metadata.ctime(), metadata.ctime_nsec()) }
}

/// Fills `root`, unless an earlier task has. `lowers` come highest first.
pub fn merge(lowers: &[PathBuf]) -> Result<()> {
    if Path::new(STAMPS).exists() {
        return Ok(());
    }
    let is_first = host::list(Path::new("upper"))?.is_empty();
    ensure!(is_first, "cannot mount the overlay that an earlier task wrote to");
    let stamp = merge_folders(lowers, Path::new("root"))?;
    fs_err::write(STAMPS, postcard::to_stdvec(&stamp)?)?;
    // A change within the same tick of the file system's clock would not show.
    while state(&fs_err::metadata(STAMPS)?).ctime == stamp.state.ctime {
        std::thread::sleep(Duration::from_millis(2));
        set_time(Path::new(STAMPS), 0)?;
    }
    Ok(())
}

fn merge_folders(folders: &[PathBuf], to: &Path) -> Result<Stamp> {
    let mut paths_by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for folder in folders {
        for name in host::list(folder)? {
            paths_by_name.entry(name.clone()).or_default().push(folder.join(name));
        }
    }
    let mut children = BTreeMap::new();
    for (name, mut paths) in paths_by_name {
        let highest = fs_err::symlink_metadata(&paths[0])?;
        let destination = to.join(&name);
        let is_folder =
            |path: &PathBuf| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        if highest.is_dir() {
            paths.truncate(paths.iter().take_while(|path| is_folder(path)).count());
            fs_err::create_dir(&destination)?;
            children.insert(name, merge_folders(&paths, &destination)?);
        } else if copy_file(&paths[0], &highest, &destination)? {
            let state = state(&fs_err::symlink_metadata(&destination)?);
            children.insert(name, Stamp { state, ..Stamp::default() });
        }
    }
    set_meta(to, meta_from(&fs_err::metadata(&folders[0])?))?;
    Ok(Stamp { state: state(&fs_err::metadata(to)?), children })
}

/// Makes `upper` hold all that has changed in `root`, if that is a copy.
pub fn write_changes() -> Result<()> {
    let Some(stamps) = host::read_if_present(Path::new(STAMPS))? else { return Ok(()) };
    let upper = Path::new("upper");
    remove_tree(upper)?;
    make_folder(upper, 0o755)?;
    write_folder(Path::new("root"), &postcard::from_bytes(&stamps)?, upper)
}

fn write_folder(folder: &Path, before: &Stamp, upper: &Path) -> Result<()> {
    let names: BTreeSet<_> = host::list(folder)?.into_iter().collect();
    let new = Stamp::default();
    for name in before.children.keys().filter(|name| !names.contains(*name)) {
        fs_err::create_dir_all(upper)?;
        make_whiteout(&upper.join(name))?;
    }
    for name in names {
        let path = folder.join(&name);
        let destination = upper.join(&name);
        let metadata = fs_err::symlink_metadata(&path)?;
        let before = before.children.get(&name);
        if metadata.is_dir() {
            write_folder(&path, before.unwrap_or(&new), &destination)?;
        } else if before.is_none_or(|before| before.state != state(&metadata)) {
            fs_err::create_dir_all(upper)?;
            if !copy_file(&path, &metadata, &destination)? {
                make_whiteout(&destination)?;
            }
        }
    }
    let metadata = fs_err::metadata(folder)?;
    if upper.exists() || before.state != state(&metadata) {
        make_folder(upper, metadata.mode())?;
    }
    Ok(())
}

/// Copies a file, a symbolic link or a FIFO. Returns `false` for anything else, which marks a deletion.
fn copy_file(path: &Path, metadata: &Metadata, to: &Path) -> Result<bool> {
    if metadata.is_symlink() {
        fs_err::os::unix::fs::symlink(fs_err::read_link(path)?, to)?;
        set_time(to, meta_from(metadata).mtime)?;
        return Ok(true);
    } else if metadata.is_file() {
        fs_err::copy(path, to)?;
    } else if metadata.file_type().is_fifo() {
        rustix::fs::mknodat(CWD, to, FileType::Fifo, Mode::empty(), 0)?;
    } else {
        return Ok(false);
    }
    set_meta(to, meta_from(metadata))?;
    Ok(true)
}

fn meta_from(metadata: &Metadata) -> Meta {
    Meta { mtime: metadata.mtime().try_into().unwrap_or_default(), ..Meta::new(metadata.mode()) }
}
