//! Lays a tree out on disk as one lower folder of an overlay.
//!
//! A step must see the same files whether its inputs were just built or came from the store, so both
//! take this one route. There are no hard links, no extended attributes and no devices.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use bstr::BString;
use rayon::prelude::*;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, mknodat};

use super::files::{at, make_folder, make_whiteout, set_meta, set_time};
use crate::base::image_path::split;
use crate::format::blob::{FILES_PER_TASK, Reader, Stack};
use crate::format::tree::{Kind, Meta, Node, Tree};

pub fn whiteouts(stack: &Stack) -> Vec<BString> {
    let entries = stack.layers.iter().flat_map(|layer| &layer.index.entries);
    // A layer from a cache is anyone's. Through a link, its whiteout would land outside the tree.
    let is_in_place = |path: &BString| {
        let folder = split(path).0;
        stack.tree.get(path).is_none()
            && stack.tree.real_path(folder).is_ok_and(|real| real == folder)
    };
    let whiteouts = entries.filter(|entry| entry.kind == Kind::Whiteout);
    whiteouts.map(|entry| entry.path.clone()).filter(is_in_place).collect()
}

pub fn unpack(
    root: &Path,
    stack: &Stack,
    whiteouts: &[BString],
    just_built: Option<&Path>,
) -> Result<()> {
    make_folder(root, 0o755)?;
    let mut folders = Vec::new();
    let mut files = Vec::new();
    for (path, node) in stack.tree.walk() {
        let place = at(root, &path);
        match &node.kind {
            Kind::Directory => {
                fs_err::create_dir(&place)?;
                folders.push((place, node.meta));
            }
            Kind::File { .. } => files.push((path, node)),
            Kind::Symlink(target) => {
                fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), &place)?;
                set_time(&place, node.meta.mtime)?;
            }
            Kind::Fifo => {
                mknodat(CWD, &place, FileType::Fifo, Mode::empty(), 0)?;
                set_meta(&place, node.meta)?;
            }
            _ => {}
        }
    }
    for path in whiteouts {
        make_whiteout(&at(root, path))?;
    }

    files.sort_by_key(|(_, node)| node.origin);
    let by_layer = files.chunk_by(|(_, a), (_, b)| a.origin.layer == b.origin.layer);
    let tasks: Vec<_> = by_layer.flat_map(|files| files.chunks(FILES_PER_TASK)).collect();
    tasks.into_par_iter().try_for_each(|files| plant_files(root, stack, files, just_built))?;

    for (place, meta) in folders.iter().rev() {
        set_meta(place, *meta)?;
    }
    Ok(set_meta(root, Meta::new(0o755))?)
}

fn plant_files(
    root: &Path,
    stack: &Stack,
    files: &[(BString, &Node)],
    just_built: Option<&Path>,
) -> Result<()> {
    let mut reader = Reader::open(&stack.layers[files[0].1.origin.layer])?;
    for (path, node) in files {
        let place = at(root, path);
        match just_built.map(|built| at(built, path)).filter(|built| is_plain(built)) {
            Some(built) => fs_err::rename(built, &place)?,
            None => reader.copy(node.origin.entry, &mut fs_err::File::create(&place)?)?,
        }
        set_meta(&place, node.meta)?;
    }
    Ok(())
}

/// Whether a file is just what inflating it would give.
fn is_plain(file: &Path) -> bool {
    let no_buffer: &mut [u8] = &mut [];
    file.symlink_metadata().is_ok_and(|found| found.is_file() && found.nlink() == 1)
        && rustix::fs::llistxattr(file, no_buffer).is_ok_and(|length| length == 0)
}

/// Whether every path is still there, and every file has its size and time.
pub fn is_intact(root: &Path, tree: &Tree, whiteouts: &[BString]) -> bool {
    is_folder_intact(root, &tree.root)
        && whiteouts.iter().all(|path| {
            at(root, path).symlink_metadata().map_or_else(|it| is_closed(&it), |_| true)
        })
}

fn is_folder_intact(place: &Path, folder: &Node) -> bool {
    let are_files_intact = || {
        // Names are looked up from here, which costs half as much as whole paths.
        let opened = rustix::fs::open(place, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        for (name, node) in folder.children.iter() {
            let stat = || rustix::fs::statat(&opened, name.as_slice(), AtFlags::SYMLINK_NOFOLLOW);
            match node.kind {
                Kind::File { size, .. } => {
                    let found = stat()?;
                    if (found.st_size.cast_unsigned(), found.st_mtime)
                        != (size, node.meta.mtime.into())
                    {
                        return Ok(false);
                    }
                }
                Kind::Symlink(_) | Kind::Fifo => _ = stat()?,
                _ => {}
            }
        }
        std::io::Result::Ok(true)
    };
    let inner = Vec::from_iter(folder.children.iter().filter(|(_, node)| node.is_directory()));
    are_files_intact().unwrap_or_else(|error| is_closed(&error))
        && inner.into_par_iter().all(|(name, node)| is_folder_intact(&at(place, name), node))
}

/// It lies in a folder that only root can enter.
fn is_closed(error: &std::io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied
}
