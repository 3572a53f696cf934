//! Decides which entries go into which blob, and which of them become hard links.

use std::collections::{BTreeMap, BTreeSet};

use super::BLOCK_SIZE;
use crate::base::image_path::is_inside;
use crate::base::target::{GpuCode, gpus_named_in};
use crate::format::tree::{Entry, Kind};
use crate::recipe::spec::PathPatterns;

/// Splits a step's entries into a GPU-neutral part, and a part for each GPU that the path of a kernel
/// file names. Each part repeats the folders that lead to its entries.
pub fn split_by_gpu(
    entries: Vec<Entry>,
    kernel_files: &PathPatterns,
) -> BTreeMap<Option<GpuCode>, Vec<Entry>> {
    let mut parts: BTreeMap<_, Vec<Entry>> = BTreeMap::new();
    let mut folders: Vec<Entry> = Vec::new();
    for entry in entries {
        folders.retain(|folder| is_inside(&entry.path, &folder.path));
        let mut gpus: BTreeSet<_> =
            gpus_named_in(&entry.path).into_iter().map(|(_, gpu)| gpu).collect();
        let is_for_one_gpu =
            gpus.len() == 1 && entry.kind != Kind::Whiteout && kernel_files.matches(&entry.path);
        let part = parts.entry(gpus.pop_first().filter(|_| is_for_one_gpu)).or_default();
        let is_in_part = |folder: &Entry| {
            part.last().is_some_and(|last| last == folder || is_inside(&last.path, &folder.path))
        };
        let present = folders.iter().take_while(|folder| is_in_part(folder)).count();
        part.extend_from_slice(&folders[present..]);
        if entry.kind == Kind::Directory {
            folders.push(entry.clone());
        }
        part.push(entry);
    }
    parts
}

/// Splits sorted entries into parts of at most `limit` bytes of content, unless one file is larger.
/// Each part repeats the folders that lead to its first entry, so that it is a valid blob.
pub fn split_by_size(entries: Vec<Entry>, limit: u64) -> Vec<Vec<Entry>> {
    let mut parts: Vec<Vec<Entry>> = Vec::new();
    let mut folders: Vec<Entry> = Vec::new();
    let mut filled = 0;
    for entry in entries {
        folders.retain(|folder| is_inside(&entry.path, &folder.path));
        let overflows = filled > 0 && entry.size() > 0 && filled + entry.size() > limit;
        if parts.is_empty() || overflows {
            parts.push(folders.clone());
            filled = 0;
        }
        filled += entry.size();
        if entry.kind == Kind::Directory {
            folders.push(entry.clone());
        }
        parts.last_mut().expect("a part was just opened").push(entry);
    }
    parts
}

/// Turns each large file that repeats an earlier one, in content and metadata, into a link to it.
/// Small files are left alone: they cost little, and a user who edits one expects one to change.
pub fn link_duplicates(entries: &mut [Entry]) {
    let mut first_paths = BTreeMap::new();
    for entry in entries {
        if let Kind::File { size, digest } = entry.kind
            && size >= BLOCK_SIZE as u64
        {
            let identity = (digest, entry.meta.mode, entry.meta.uid, entry.meta.gid);
            let first = first_paths.entry(identity).or_insert_with(|| entry.path.clone());
            if *first != entry.path {
                entry.kind = Kind::HardLink(first.clone());
            }
        }
    }
}
