//! Finds the paths at which two trees differ. Times do not count.

use std::collections::BTreeSet;
use std::mem::discriminant;

use anyhow::Result;
use bstr::BString;
use serde::{Serialize, Serializer};

use crate::base::image_path::join;
use crate::format::tree::{Kind, Node};
use crate::image::Files;

#[derive(Serialize)]
pub struct FileChange {
    #[serde(serialize_with = "serialize_absolute")]
    pub path: BString,
    pub change: ChangeKind,
    /// The size is 0 for anything but a regular file.
    pub from_size: u64,
    pub to_size: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChangeKind {
    Added,
    Removed,
    Type,
    /// The content of a file or the target of a link has changed.
    Content,
    Mode,
    Owner,
}

impl std::fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

fn serialize_absolute<S: Serializer>(path: &BString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("/{path}"))
}

/// Lists the changes from `old` to `new`, in the order of their paths.
pub fn files(old: &Files, new: &Files) -> Result<Vec<FileChange>> {
    let mut pairs = Vec::new();
    pair_children(b"", Some(&old.tree.root), Some(&new.tree.root), &mut pairs);
    let is_same_entry = |before: &Node, after: &Node| {
        let entry = old.blob_entry(before.origin);
        entry.is_some() && entry == new.blob_entry(after.origin)
    };
    let needs_hashing = |before: &Node, after: &Node| {
        are_files_of_same_size(&before.kind, &after.kind)
            && (before.kind.is_unhashed() || after.kind.is_unhashed())
            && !is_same_entry(before, after)
    };
    let to_hash = pairs
        .iter()
        .filter_map(|pair| pair.old.zip(pair.new))
        .filter(|(before, after)| needs_hashing(before, after));
    let old_digests = old.digests(to_hash.clone().map(|(before, _)| before))?;
    let new_digests = new.digests(to_hash.map(|(_, after)| after))?;
    let content_differs = |before: &Node, after: &Node| {
        if needs_hashing(before, after) {
            old_digests[&before.origin] != new_digests[&after.origin]
        } else {
            before.kind != after.kind && !is_same_entry(before, after)
        }
    };

    let size = |node: Option<&Node>| node.map_or(0, |node| node.kind.size());
    let changes = pairs.into_iter().filter_map(|Pair { path, old, new }| {
        let change = match (old, new) {
            (None, _) => ChangeKind::Added,
            (_, None) => ChangeKind::Removed,
            (Some(before), Some(after)) => classify(before, after, content_differs(before, after))?,
        };
        Some(FileChange { path, change, from_size: size(old), to_size: size(new) })
    });
    Ok(changes.collect())
}

fn are_files_of_same_size(old: &Kind, new: &Kind) -> bool {
    match (old, new) {
        (Kind::File { size: old_size, .. }, Kind::File { size: new_size, .. }) => {
            old_size == new_size
        }
        _ => false,
    }
}

/// Returns the most important way in which two nodes at one path differ.
fn classify(old: &Node, new: &Node, content_differs: bool) -> Option<ChangeKind> {
    if discriminant(&old.kind) != discriminant(&new.kind) {
        Some(ChangeKind::Type)
    } else if content_differs {
        Some(ChangeKind::Content)
    } else if old.meta.mode != new.meta.mode && !matches!(old.kind, Kind::Symlink(_)) {
        Some(ChangeKind::Mode)
    } else if old.meta.uid != new.meta.uid || old.meta.gid != new.meta.gid {
        Some(ChangeKind::Owner)
    } else {
        None
    }
}

/// The nodes that the two trees have at one path.
struct Pair<'a> {
    path: BString,
    old: Option<&'a Node>,
    new: Option<&'a Node>,
}

fn pair_children<'a>(
    folder: &[u8],
    old: Option<&'a Node>,
    new: Option<&'a Node>,
    pairs: &mut Vec<Pair<'a>>,
) {
    let names: BTreeSet<_> =
        old.into_iter().chain(new).flat_map(|node| node.children.keys()).collect();
    for name in names {
        let old = old.and_then(|node| node.children.get(name));
        let new = new.and_then(|node| node.children.get(name));
        let path = join(folder, name);
        pairs.push(Pair { path: path.clone(), old, new });
        pair_children(&path, old, new, pairs);
    }
}
