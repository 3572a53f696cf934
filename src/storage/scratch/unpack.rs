//! Unpacks a tree to disk as one lower folder of an overlay.
//!
//! A step must see the same files whether its inputs were just built or came from the store, so both
//! take this one route. There are no hard links, no extended attributes and no devices.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use bstr::BString;
use rayon::prelude::*;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::files::{make_folder, make_whiteout, path_in, set_meta, set_time};
use crate::base::image_path::split;
use crate::format::blob::{BlobStack, FILES_PER_TASK, Reader};
use crate::format::tree::{Kind, Meta, Node};

/// Returns the paths that `stack` deletes from the lower folders beneath it.
pub fn whiteouts(stack: &BlobStack) -> Vec<BString> {
    let entries = stack.blobs.iter().flat_map(|blob| &blob.index.entries);
    // A blob from a cache is untrusted. Through a link, its whiteout would land outside the tree.
    let is_in_place = |path: &BString| {
        let (folder, _) = split(path);
        stack.tree.get(path).is_none()
            && stack.tree.real_path(folder).is_ok_and(|real| real == folder)
    };
    let whiteouts = entries.filter(|entry| entry.kind == Kind::Whiteout);
    whiteouts.map(|entry| entry.path.clone()).filter(is_in_place).collect()
}

pub fn unpack(
    root: &Path,
    stack: &BlobStack,
    whiteouts: &[BString],
    just_built: Option<&Path>,
) -> Result<()> {
    make_folder(root, 0o755)?;
    let mut folders = Vec::new();
    let mut files = Vec::new();
    for (path, node) in stack.tree.walk() {
        let on_disk = path_in(root, &path);
        match &node.kind {
            Kind::Directory => {
                fs_err::create_dir(&on_disk)?;
                folders.push((on_disk, node.meta));
            }
            Kind::File { .. } => files.push((path, node)),
            Kind::Symlink(target) => {
                fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), &on_disk)?;
                set_time(&on_disk, node.meta.mtime)?;
            }
            Kind::Fifo => {
                mknodat(CWD, &on_disk, FileType::Fifo, Mode::empty(), 0)?;
                set_meta(&on_disk, node.meta)?;
            }
            _ => {}
        }
    }
    for path in whiteouts {
        make_whiteout(&path_in(root, path))?;
    }

    files.sort_by_key(|(_, node)| node.origin);
    let by_blob = files.chunk_by(|(_, a), (_, b)| a.origin.blob == b.origin.blob);
    let tasks: Vec<_> = by_blob.flat_map(|files| files.chunks(FILES_PER_TASK)).collect();
    tasks.into_par_iter().try_for_each(|files| unpack_files(root, stack, files, just_built))?;

    for (on_disk, meta) in folders.iter().rev() {
        set_meta(on_disk, *meta)?;
    }
    Ok(set_meta(root, Meta::new(0o755))?)
}

/// Unpacks `files`, which all come from one blob.
fn unpack_files(
    root: &Path,
    stack: &BlobStack,
    files: &[(BString, &Node)],
    just_built: Option<&Path>,
) -> Result<()> {
    let (_, first) = files[0];
    let mut reader = Reader::open(&stack.blobs[first.origin.blob])?;
    for (path, node) in files {
        let on_disk = path_in(root, path);
        match just_built.map(|built| path_in(built, path)).filter(|built| is_plain_file(built)) {
            Some(built) => fs_err::rename(built, &on_disk)?,
            None => reader.copy(node.origin.entry, &mut fs_err::File::create(&on_disk)?)?,
        }
        set_meta(&on_disk, node.meta)?;
    }
    Ok(())
}

/// Whether a file has no other hard link and no extended attribute, just like an inflated one.
fn is_plain_file(file: &Path) -> bool {
    let no_buffer: &mut [u8] = &mut [];
    file.symlink_metadata().is_ok_and(|metadata| metadata.is_file() && metadata.nlink() == 1)
        && rustix::fs::llistxattr(file, no_buffer).is_ok_and(|length| length == 0)
}
