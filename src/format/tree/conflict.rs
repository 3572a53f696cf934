//! Finds layers that were built apart and disagree on a path.
//!
//! Stacking a change is a three-way merge. It may cover what it saw when it was made, and it may
//! repeat what is there. Covering anything else would make the image depend on the stack's order.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};

use super::{Entry, Kind};
use crate::base::image_path::join;

/// One step's output.
pub struct Change<'a> {
    pub entries: Vec<&'a Entry>,
    /// The changes that lay beneath it when it was made, lowest first. `None` trusts it as it lies.
    pub saw: Option<&'a [usize]>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Conflict {
    pub path: BString,
    pub lower: usize,
    pub upper: usize,
    pub difference: &'static str,
}

/// What the change with this number makes of a path.
type Version<'a> = (usize, &'a Entry);

/// The first conflict in `stack`, whose numbers are keys of `changes`.
pub fn find_conflict(changes: &BTreeMap<usize, Change<'_>>, stack: &[usize]) -> Option<Conflict> {
    let numbered = changes.iter().flat_map(|(&id, it)| it.entries.iter().map(move |&it| (id, it)));
    let mut all = Vec::from_iter(numbered);
    all.sort_by_key(|(_, entry)| &entry.path);
    let merges = stack.iter().enumerate().filter_map(|(height, &upper)| {
        Some(Merge { all: &all, beneath: &stack[..height], saw: changes.get(&upper)?.saw?, upper })
    });
    let mut merges = Vec::from_iter(merges);
    let mut later = &all[..];
    let mut lowest = None;
    for versions in by_path(&all) {
        later = &later[versions.len()..];
        let check =
            |(number, merge): (usize, &Merge<'_>)| Some((number, merge.check(versions, later)?));
        if let Some((number, conflict)) = merges.iter().enumerate().find_map(check) {
            // From here on, only a lower change's conflict matters.
            merges.truncate(number);
            lowest = Some(conflict);
        }
    }
    lowest
}

fn by_path<'a>(sorted: &'a [Version<'a>]) -> impl Iterator<Item = &'a [Version<'a>]> {
    sorted.chunk_by(|a, b| a.1.path == b.1.path)
}

/// Those of `sorted` whose paths start with `prefix`.
fn starting_with<'a>(sorted: &'a [Version<'a>], prefix: &[u8]) -> &'a [Version<'a>] {
    let rest = &sorted[sorted.partition_point(|it| it.1.path.as_slice() < prefix)..];
    &rest[..rest.partition_point(|it| it.1.path.starts_with(prefix))]
}

struct Merge<'a> {
    /// By path.
    all: &'a [Version<'a>],
    beneath: &'a [usize],
    saw: &'a [usize],
    upper: usize,
}

impl<'a> Merge<'a> {
    /// `later` are the versions of all paths that sort after this one.
    fn check(&self, versions: &[Version<'a>], later: &'a [Version<'a>]) -> Option<Conflict> {
        let new = self.top(versions, &[self.upper])?.1;
        let conflict = |path: &BString, lower, difference| {
            Some(Conflict { path: path.clone(), lower, upper: self.upper, difference })
        };
        let path = &versions[0].1.path;
        if let Some((lower, old)) = self.unseen(versions)
            && let Some(difference) = difference(old, new)
        {
            return conflict(path, lower, difference);
        }
        if new.kind == Kind::Directory || !later.first()?.1.path.starts_with(path) {
            return None;
        }
        by_path(starting_with(later, &join(path, b""))).find_map(|versions| {
            let (lower, _) = self.unseen(versions).filter(|(_, old)| old.kind != Kind::Whiteout)?;
            conflict(&versions[0].1.path, lower, DELETES)
        })
    }

    /// The highest version in `stack`, with a hard link replaced by its file.
    fn top(&self, versions: &[Version<'a>], stack: &[usize]) -> Option<Version<'a>> {
        let of = |id: &usize| versions.iter().rfind(|it| it.0 == *id);
        let &(id, entry) = stack.iter().rev().find_map(of)?;
        let Kind::HardLink(file) = &entry.kind else { return Some((id, entry)) };
        let file = by_path(starting_with(self.all, file)).next().filter(|it| it[0].1.path == *file);
        let file = file.and_then(|versions| versions.iter().rfind(|it| it.0 == id));
        Some(file.copied().unwrap_or((id, entry)))
    }

    /// The version that lies beneath, unless the upper change saw it or its equal.
    fn unseen(&self, versions: &[Version<'a>]) -> Option<Version<'a>> {
        let (lower, old) = self.top(versions, self.beneath)?;
        let seen = self.saw.contains(&lower)
            || self
                .top(versions, self.saw)
                .is_some_and(|(_, seen)| difference(seen, old).is_none());
        (!seen).then_some((lower, old))
    }
}

const DELETES: &str = "one deletes it";

fn difference(old: &Entry, new: &Entry) -> Option<&'static str> {
    match (&old.kind, &new.kind) {
        (a, b) if a == b => (old.meta.mode != new.meta.mode).then_some("its mode differs"),
        (Kind::Whiteout, _) | (_, Kind::Whiteout) => Some(DELETES),
        // Python's bytecode for one source varies with what it compiled before. Either copy serves.
        (Kind::File { .. }, Kind::File { .. }) if new.path.contains_str("/__pycache__/") => None,
        (Kind::File { .. }, Kind::File { .. }) => Some("its content differs"),
        (Kind::Symlink(_), Kind::Symlink(_)) => Some("the link's target differs"),
        _ => Some("its type differs"),
    }
}
