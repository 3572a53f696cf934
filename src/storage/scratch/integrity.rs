//! Finds out whether an unpacked tree is still as it was unpacked.
//!
//! The root is written last, so a file with a later ctime has been touched, and only such a file is read.

use std::io::{self, ErrorKind};
use std::path::Path;

use bstr::BString;
use rayon::prelude::*;
use rustix::fs::{AtFlags, Mode, OFlags, Stat};

use super::files::path_in;
use crate::base::digest::Digest;
use crate::format::tree::{EPOCH, Kind, Node, Tree};

/// A path that only root can read cannot be checked, and counts as intact. With `hashes_all`, every
/// file is read, which also finds what a failing disk has changed.
pub fn is_intact(root: &Path, tree: &Tree, whiteouts: &[BString], hashes_all: bool) -> bool {
    let Ok(unpacked) = rustix::fs::stat(root) else { return false };
    let comparison = Comparison { unpacked, hashes_all };
    unpacked.st_mtime == i64::from(EPOCH)
        && comparison.is_folder_intact(root, &tree.root)
        && whiteouts.iter().all(|path| match path_in(root, path).symlink_metadata() {
            Ok(_) => true,
            Err(error) => is_permission_denied(&error),
        })
}

struct Comparison {
    /// The status of the tree's root.
    unpacked: Stat,
    hashes_all: bool,
}

impl Comparison {
    fn is_folder_intact(&self, on_disk: &Path, folder: &Node) -> bool {
        let subfolders: Vec<_> =
            folder.children.iter().filter(|(_, node)| node.is_directory()).collect();
        self.are_children_intact(on_disk, folder)
            .unwrap_or_else(|error| is_permission_denied(&error))
            && subfolders
                .into_par_iter()
                .all(|(name, node)| self.is_folder_intact(&path_in(on_disk, name), node))
    }

    fn are_children_intact(&self, on_disk: &Path, folder: &Node) -> io::Result<bool> {
        // Looking names up from an open folder costs half as much as looking up whole paths.
        let opened = rustix::fs::open(on_disk, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        for (name, node) in folder.children.iter() {
            // Devices are not unpacked.
            if matches!(node.kind, Kind::CharDevice { .. } | Kind::BlockDevice { .. }) {
                continue;
            }
            let found = rustix::fs::statat(&opened, name.as_slice(), AtFlags::SYMLINK_NOFOLLOW)?;
            let has_size = match node.kind {
                Kind::File { size, .. } => found.st_size.cast_unsigned() == size,
                _ => true,
            };
            // A folder's time shows that a file was added to it.
            if !has_size || found.st_mtime != i64::from(node.meta.mtime) {
                return Ok(false);
            }
            if self.is_suspect(&found) && !is_unchanged(&path_in(on_disk, name), &found, node) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_suspect(&self, file: &Stat) -> bool {
        let changed = |file: &Stat| (file.st_ctime, file.st_ctime_nsec);
        self.hashes_all || changed(file) > changed(&self.unpacked)
    }
}

/// Compares the permissions and the content. A file whose digest is not known counts as changed.
fn is_unchanged(path: &Path, found: &Stat, node: &Node) -> bool {
    let has_mode = found.st_mode & 0o777 == u32::from(node.meta.mode) & 0o777;
    match &node.kind {
        Kind::Symlink(target) => std::fs::read_link(path)
            .is_ok_and(|found| found.as_os_str().as_encoded_bytes() == target.as_slice()),
        &Kind::File { size, digest } if has_mode && size > 0 => std::fs::File::open(path)
            .and_then(Digest::from_reader)
            .map_or_else(|error| is_permission_denied(&error), |(found, _)| found == digest),
        _ => has_mode,
    }
}

fn is_permission_denied(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied
}
