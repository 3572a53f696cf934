//! The root where there is no overlay: a copy of the lower folders. What a task changes in it is
//! written to the upper folder afterwards, so the rest of imgbuild sees no difference.
//!
//! This runs inside the user namespace, where no mode is an obstacle, and starts in the sandbox's folder.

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

/// The file that describes the copy as it was made. It is there once the copy is whole.
pub const STAMPS: &str = "stamps";

/// No task can change a file and keep both its inode and its ctime.
#[derive(Default, Serialize, Deserialize)]
struct Stamp {
    state: (u64, (i64, i64)),
    children: BTreeMap<OsString, Self>,
}

fn state(file: &Metadata) -> (u64, (i64, i64)) {
    (file.ino(), (file.ctime(), file.ctime_nsec()))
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
    while state(&fs_err::metadata(STAMPS)?).1 == stamp.state.1 {
        std::thread::sleep(Duration::from_millis(2));
        set_time(Path::new(STAMPS), 0)?;
    }
    Ok(())
}

fn merge_folders(folders: &[PathBuf], to: &Path) -> Result<Stamp> {
    let mut holders: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for folder in folders {
        for name in host::list(folder)? {
            holders.entry(name.clone()).or_default().push(folder.join(name));
        }
    }
    let mut children = BTreeMap::new();
    for (name, mut paths) in holders {
        let highest = fs_err::symlink_metadata(&paths[0])?;
        let place = to.join(&name);
        let is_folder = |path: &PathBuf| path.symlink_metadata().is_ok_and(|it| it.is_dir());
        if highest.is_dir() {
            paths.truncate(paths.iter().take_while(|it| is_folder(it)).count());
            fs_err::create_dir(&place)?;
            children.insert(name, merge_folders(&paths, &place)?);
        } else if copy_file(&paths[0], &highest, &place)? {
            let state = state(&fs_err::symlink_metadata(&place)?);
            children.insert(name, Stamp { state, ..Stamp::default() });
        }
    }
    set_meta(to, meta(&fs_err::metadata(&folders[0])?))?;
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
    let names = BTreeSet::from_iter(host::list(folder)?);
    let new = Stamp::default();
    for name in before.children.keys().filter(|name| !names.contains(*name)) {
        fs_err::create_dir_all(upper)?;
        make_whiteout(&upper.join(name))?;
    }
    for name in names {
        let path = folder.join(&name);
        let place = upper.join(&name);
        let found = fs_err::symlink_metadata(&path)?;
        let before = before.children.get(&name);
        if found.is_dir() {
            write_folder(&path, before.unwrap_or(&new), &place)?;
        } else if before.is_none_or(|it| it.state != state(&found)) {
            fs_err::create_dir_all(upper)?;
            if !copy_file(&path, &found, &place)? {
                make_whiteout(&place)?;
            }
        }
    }
    let found = fs_err::metadata(folder)?;
    if upper.exists() || before.state != state(&found) {
        make_folder(upper, found.mode())?;
    }
    Ok(())
}

/// Says whether it is of a kind that an image can hold. Any other stands for a deletion.
fn copy_file(path: &Path, found: &Metadata, to: &Path) -> Result<bool> {
    if found.is_symlink() {
        fs_err::os::unix::fs::symlink(fs_err::read_link(path)?, to)?;
        set_time(to, meta(found).mtime)?;
        return Ok(true);
    } else if found.is_file() {
        fs_err::copy(path, to)?;
    } else if found.file_type().is_fifo() {
        rustix::fs::mknodat(CWD, to, FileType::Fifo, Mode::empty(), 0)?;
    } else {
        return Ok(false);
    }
    set_meta(to, meta(found))?;
    Ok(true)
}

fn meta(found: &Metadata) -> Meta {
    Meta { mtime: found.mtime().try_into().unwrap_or_default(), ..Meta::new(found.mode()) }
}
