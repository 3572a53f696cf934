//! Computes the fewest entries that turn one tree into another.

use std::collections::BTreeSet;

use super::{EPOCH, Entry, Kind, Meta, Node, Tree};
use crate::base::image_path::join;

/// Returns the changed paths, each after the folders that lead to it.
///
/// Times and owners are no change, since a step controls neither. A path keeps the owner that it had.
/// There is no opaque whiteout, which would hide what an unrelated layer has in the same folder.
pub fn diff(before: &Tree, after: &Tree) -> Vec<Entry> {
    let mut changes = Vec::new();
    diff_folder(b"", Some(&before.root), &after.root, &mut changes);
    changes
}

fn diff_folder(path: &[u8], before: Option<&Node>, after: &Node, changes: &mut Vec<Entry>) {
    if before.is_some_and(|before| before.children.is_shared_with(&after.children)) {
        return;
    }
    let old_names = before.into_iter().flat_map(|before| before.children.keys());
    for name in old_names.chain(after.children.keys()).collect::<BTreeSet<_>>() {
        let old = before.and_then(|before| before.children.get(name));
        let Some(new) = after.children.get(name) else {
            changes.push(Entry::new(join(path, name), 0, Kind::Whiteout));
            continue;
        };
        let unchanged =
            old.is_some_and(|old| old.kind == new.kind && old.meta.mode == new.meta.mode);
        if unchanged && !new.is_directory() {
            continue;
        }
        let path = join(path, name);
        let meta = Meta { mode: new.meta.mode, mtime: EPOCH, ..old.unwrap_or(new).meta };
        changes.push(Entry { path: path.clone(), meta, kind: new.kind.clone() });
        if new.is_directory() {
            let count = changes.len();
            diff_folder(&path, old, new, changes);
            if unchanged && changes.len() == count {
                changes.pop();
            }
        }
    }
}
