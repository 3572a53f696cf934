//! A store that a Unix group shares: its folder is set-gid, and the group may write to it.
//!
//! All that is made in it then takes the folder's permissions, whatever its maker's umask.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::system::atomic_file;

const SHARED: u32 = libc::S_ISGID | libc::S_IWGRP;

/// The folder's mode, if it is shared.
#[derive(Clone, Copy)]
pub struct Group(Option<u32>);

impl Group {
    pub fn of(folder: &Path) -> Self {
        Self(folder.metadata().ok().map(|it| it.mode()).filter(|mode| mode & SHARED == SHARED))
    }

    pub fn make_folder(self, path: &Path) -> io::Result<()> {
        fs_err::create_dir_all(path)?;
        // Not sticky: a member must be able to replace another's note.
        if let Some(mode) = self.0.map(|mode| mode & (libc::S_ISGID | 0o777)) {
            // Only its owner can, and has.
            std::fs::set_permissions(path, Permissions::from_mode(mode)).ok();
        }
        Ok(())
    }

    /// Gives the others as much of `mode` as the folder does.
    pub fn share(self, file: &File, mode: u32) {
        if let Some(allowed) = self.0 {
            // As for a folder.
            file.set_permissions(Permissions::from_mode(mode & allowed)).ok();
        }
    }

    /// A file that any member may write to. It is made if it is missing.
    pub fn open(self, path: &Path) -> io::Result<File> {
        let mut options = fs_err::OpenOptions::new();
        let file = options.read(true).write(true).create(true).open(path)?.into_file();
        self.share(&file, atomic_file::WRITABLE);
        Ok(file)
    }
}
