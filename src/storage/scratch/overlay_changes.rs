//! Reads what a step left in an overlay's upper folder.

use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::files::{at, set_mode};
use crate::base::digest::Digest;
use crate::base::image_path::join;
use crate::format::tree::{Entry, Kind};
use crate::system::host;

const OPAQUE: &str = "user.overlay.opaque";

/// The upper folder as a layer. While it lives, the user can read every file, even one of mode 000.
pub struct Scan {
    root: PathBuf,
    /// Files have no digest until [`Scan::hash`] gives them one.
    pub entries: Vec<Entry>,
    /// What had to be opened up, with its own mode.
    opened: Vec<(PathBuf, u32)>,
}

impl Scan {
    pub fn of(upper: &Path) -> Result<Self> {
        let mut scan = Self { root: upper.into(), entries: Vec::new(), opened: Vec::new() };
        scan.grant(upper, fs_err::metadata(upper)?.mode(), 0o700)?;
        scan.folder(b"")?;
        Ok(scan)
    }

    fn folder(&mut self, folder: &[u8]) -> Result<()> {
        for name in host::list(&at(&self.root, folder))? {
            let path = join(folder, &name.into_vec());
            let place = at(&self.root, &path);
            let found = fs_err::symlink_metadata(&place)?;
            let file_type = found.file_type();
            let mode = found.mode();
            if file_type.is_dir() {
                self.grant(&place, mode, 0o700)?;
                self.entries.push(Entry::new(path.clone(), mode, Kind::Directory));
                if is_opaque(&place) {
                    self.entries.push(Entry::new(path.clone(), 0, Kind::Opaque));
                }
                self.folder(&path)?;
                continue;
            }
            let kind = if file_type.is_file() {
                self.grant(&place, mode, 0o400)?;
                Kind::unhashed_file(found.len())
            } else if file_type.is_symlink() {
                Kind::Symlink(fs_err::read_link(&place)?.into_os_string().into_vec().into())
            } else if file_type.is_fifo() {
                Kind::Fifo
            } else {
                // Overlayfs's whiteout, or a socket, which no image can hold.
                Kind::Whiteout
            };
            self.entries.push(Entry::new(path, mode, kind));
        }
        Ok(())
    }

    fn grant(&mut self, place: &Path, mode: u32, needed: u32) -> Result<()> {
        if mode & needed != needed {
            set_mode(place, mode | needed)?;
            self.opened.push((place.into(), mode));
        }
        Ok(())
    }

    pub fn hash(&mut self) -> Result<()> {
        self.entries.par_iter_mut().try_for_each(|entry| {
            if let Kind::File { digest, .. } = &mut entry.kind {
                let file = fs_err::File::open(at(&self.root, &entry.path))?;
                // Only the bare file can fill a buffer that was not zeroed.
                (*digest, _) = Digest::of_reader(file.file())
                    .with_context(|| format!("cannot read `/{}`", entry.path))?;
            }
            Ok(())
        })
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        for (place, mode) in self.opened.iter().rev() {
            // A file that was moved into a tree is gone from here.
            set_mode(place, *mode).ok();
        }
    }
}

fn is_opaque(folder: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(folder, OPAQUE, &mut value).is_ok() && value == *b"y"
}
