//! The paths at which two trees differ. Times do not count.

use std::mem::discriminant;

use anyhow::Result;
use bstr::BString;
use serde::{Serialize, Serializer};

use crate::base::image_path::join;
use crate::format::tree::{Kind, Node};
use crate::image::Files;

#[derive(Serialize)]
pub struct FileChange {
    #[serde(serialize_with = "from_the_root")]
    pub path: BString,
    pub change: How,
    /// 0 for what is no file.
    pub from_size: u64,
    pub to_size: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum How {
    Added,
    Removed,
    Type,
    /// Also where a link leads.
    Content,
    Mode,
    Owner,
}

impl std::fmt::Display for How {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

fn from_the_root<S: Serializer>(path: &BString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("/{path}"))
}

/// In the order of their paths.
pub fn files(old: &Files, new: &Files) -> Result<Vec<FileChange>> {
    let mut pairs = Vec::new();
    pair_children(b"", Some(&old.tree.root), Some(&new.tree.root), &mut pairs);
    let is_same_entry = |a: &Node, b: &Node| {
        old.place_in_layer(a.origin).is_some_and(|it| Some(it) == new.place_in_layer(b.origin))
    };
    let must_be_read = |a: &Node, b: &Node| {
        matches!((&a.kind, &b.kind), (Kind::File { size, .. }, Kind::File { size: other, .. }) if size == other)
            && (a.kind.is_unhashed() || b.kind.is_unhashed())
            && !is_same_entry(a, b)
    };
    let unread = pairs.iter().filter_map(|(_, a, b)| a.zip(*b)).filter(|(a, b)| must_be_read(a, b));
    let old_digests = old.digests(unread.clone().map(|it| it.0))?;
    let new_digests = new.digests(unread.map(|it| it.1))?;

    let how = |a: Option<&Node>, b: Option<&Node>| match (a, b) {
        (None, _) => Some(How::Added),
        (_, None) => Some(How::Removed),
        (Some(a), Some(b)) => {
            let has_other_content = if must_be_read(a, b) {
                old_digests[&a.origin] != new_digests[&b.origin]
            } else {
                a.kind != b.kind && !is_same_entry(a, b)
            };
            let differences = [
                (discriminant(&a.kind) != discriminant(&b.kind), How::Type),
                (has_other_content, How::Content),
                (a.meta.mode != b.meta.mode && !matches!(a.kind, Kind::Symlink(_)), How::Mode),
                ((a.meta.uid, a.meta.gid) != (b.meta.uid, b.meta.gid), How::Owner),
            ];
            differences.into_iter().find(|it| it.0).map(|it| it.1)
        }
    };
    let size = |node: Option<&Node>| node.map_or(0, |it| it.kind.size());
    let changes = pairs.into_iter().filter_map(|(path, a, b)| {
        Some(FileChange { path, change: how(a, b)?, from_size: size(a), to_size: size(b) })
    });
    Ok(changes.collect())
}

type Pair<'a> = (BString, Option<&'a Node>, Option<&'a Node>);

fn pair_children<'a>(
    folder: &[u8],
    old: Option<&'a Node>,
    new: Option<&'a Node>,
    pairs: &mut Vec<Pair<'a>>,
) {
    let names = old.into_iter().chain(new).flat_map(|it| it.children.keys());
    for name in std::collections::BTreeSet::from_iter(names) {
        let [old, new] = [old, new].map(|it| it?.children.get(name));
        let path = join(folder, name);
        pairs.push((path.clone(), old, new));
        pair_children(&path, old, new, pairs);
    }
}
