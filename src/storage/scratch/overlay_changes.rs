//! Reads what a step left in an overlay's upper folder.

use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::files::{path_in, set_mode};
use crate::base::digest::Digest;
use crate::base::image_path::join;
use crate::format::tree::{Entry, Kind};
use crate::system::host;

const OPAQUE: &str = "user.overlay.opaque";

/// The entries of an upper folder. While a scan lives, the user can read every file, even one of mode 000.
pub struct OverlayChanges {
    root: PathBuf,
    /// Files have no digest until [`Self::hash`] gives them one.
    pub entries: Vec<Entry>,
    /// The paths that had to be made readable, with the modes to restore.
    original_modes: Vec<(PathBuf, u32)>,
}

impl OverlayChanges {
    pub fn scan(upper: &Path) -> Result<Self> {
        let mut scan = Self { root: upper.into(), entries: Vec::new(), original_modes: Vec::new() };
        scan.ensure_access(upper, fs_err::metadata(upper)?.mode(), 0o700)?;
        scan.scan_folder(b"")?;
        Ok(scan)
    }

    fn scan_folder(&mut self, folder: &[u8]) -> Result<()> {
        for name in host::list(&path_in(&self.root, folder))? {
            let path = join(folder, &name.into_vec());
            let on_disk = path_in(&self.root, &path);
            let metadata = fs_err::symlink_metadata(&on_disk)?;
            let file_type = metadata.file_type();
            let mode = metadata.mode();
            if file_type.is_dir() {
                self.ensure_access(&on_disk, mode, 0o700)?;
                self.entries.push(Entry::new(path.clone(), mode, Kind::Directory));
                if is_opaque(&on_disk) {
                    self.entries.push(Entry::new(path.clone(), 0, Kind::Opaque));
                }
                self.scan_folder(&path)?;
                continue;
            }
            let kind = if file_type.is_file() {
                self.ensure_access(&on_disk, mode, 0o400)?;
                Kind::unhashed_file(metadata.len())
            } else if file_type.is_symlink() {
                Kind::Symlink(fs_err::read_link(&on_disk)?.into_os_string().into_vec().into())
            } else if file_type.is_fifo() {
                Kind::Fifo
            } else {
                // This is overlayfs's whiteout, or a socket, which no image can hold.
                Kind::Whiteout
            };
            self.entries.push(Entry::new(path, mode, kind));
        }
        Ok(())
    }

    fn ensure_access(&mut self, on_disk: &Path, mode: u32, needed: u32) -> Result<()> {
        if mode & needed != needed {
            set_mode(on_disk, mode | needed)?;
            self.original_modes.push((on_disk.into(), mode));
        }
        Ok(())
    }

    pub fn hash(&mut self) -> Result<()> {
        self.entries.par_iter_mut().try_for_each(|entry| {
            if let Kind::File { digest, .. } = &mut entry.kind {
                let file = fs_err::File::open(path_in(&self.root, &entry.path))?;
                // Unlike its `fs_err` wrapper, std's file reads into a buffer without zeroing it first.
                (*digest, _) = Digest::from_reader(file.file())
                    .with_context(|| format!("cannot read `/{}`", entry.path))?;
            }
            Ok(())
        })
    }
}

impl Drop for OverlayChanges {
    fn drop(&mut self) {
        for (on_disk, mode) in self.original_modes.iter().rev() {
            // A file that was moved into a tree is gone from here.
            set_mode(on_disk, *mode).ok();
        }
    }
}

fn is_opaque(folder: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(folder, OPAQUE, &mut value).is_ok() && value == *b"y"
}
