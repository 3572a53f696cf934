//! File operations that give the same result for every user and umask.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};

use crate::format::tree::Meta;
use crate::system::host;

/// Returns where a tree's `path` lies when the tree is unpacked at `root`.
pub fn path_in(root: &Path, path: &[u8]) -> PathBuf {
    root.join(OsStr::from_bytes(path))
}

/// Joins `path` to `root` in such a way that no `..` can lead out of `root`.
pub fn confined_path(root: &Path, path: &Path) -> PathBuf {
    path_in(root, &crate::base::image_path::normalize(path.as_os_str().as_bytes()))
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs_err::set_permissions(path, Permissions::from_mode(mode))
}

/// Sets the access and modification times, without following a symbolic link.
pub fn set_time(path: &Path, seconds: u32) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds.into(), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Sets the mode and the time. Every file belongs to the user, who is root in the sandbox.
pub fn set_meta(path: &Path, meta: Meta) -> io::Result<()> {
    set_mode(path, meta.mode.into())?;
    set_time(path, meta.mtime)
}

pub fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    fs_err::create_dir_all(path)?;
    set_meta(path, Meta::new(mode))
}

/// Marks a deletion with overlayfs's character device. Where that cannot be made there is no overlay
/// either, so a socket stands in for it: no image can hold one.
pub fn make_whiteout(path: &Path) -> io::Result<()> {
    let make = |kind| rustix::fs::mknodat(CWD, path, kind, Mode::empty(), 0);
    Ok(make(FileType::CharacterDevice).or_else(|_| make(FileType::Socket))?)
}

/// Removes a folder if it is there, whatever the modes inside.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs_err::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            make_folders_writable(path)?;
            fs_err::remove_dir_all(path)
        }
        result => result,
    }
}

fn make_folders_writable(path: &Path) -> io::Result<()> {
    if fs_err::symlink_metadata(path)?.is_dir() {
        set_mode(path, 0o700)?;
        for name in host::list(path)? {
            make_folders_writable(&path.join(name))?;
        }
    }
    Ok(())
}
