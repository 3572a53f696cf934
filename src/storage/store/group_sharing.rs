//! Lets a Unix group share a store. A store is shared if its folder is set-gid and group-writable.
//!
//! All that is made in it then takes the folder's permissions, whatever the user's umask.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::system::atomic_file;

const SHARED: u32 = libc::S_ISGID | libc::S_IWGRP;

#[derive(Clone, Copy)]
pub struct Group {
    /// The mode of the store's folder, if the store is shared.
    shared_mode: Option<u32>,
}

impl Group {
    pub fn from_folder(folder: &Path) -> Self {
        let mode = folder.metadata().ok().map(|metadata| metadata.mode());
        Self { shared_mode: mode.filter(|mode| mode & SHARED == SHARED) }
    }

    pub fn make_folder(self, path: &Path) -> io::Result<()> {
        fs_err::create_dir_all(path)?;
        if let Some(shared_mode) = self.shared_mode {
            // The sticky bit is dropped, since a member must be able to replace another's note.
            let mode = shared_mode & (libc::S_ISGID | 0o777);
            // This fails for anyone but the folder's owner, who has done it already.
            std::fs::set_permissions(path, Permissions::from_mode(mode)).ok();
        }
        Ok(())
    }

    /// Gives `file` as much of `mode` as the store's folder allows.
    pub fn share(self, file: &File, mode: u32) {
        if let Some(allowed) = self.shared_mode {
            // This fails for anyone but the file's owner, who has done it already.
            file.set_permissions(Permissions::from_mode(mode & allowed)).ok();
        }
    }

    /// Opens a file that any member may write to, and creates it if it is missing.
    pub fn open(self, path: &Path) -> io::Result<File> {
        let mut options = fs_err::OpenOptions::new();
        let file = options.read(true).write(true).create(true).open(path)?.into_file();
        self.share(&file, atomic_file::WRITABLE);
        Ok(file)
    }
}
