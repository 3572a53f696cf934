//! Finds layers that were built apart and disagree on a path.
//!
//! Stacking a change is a three-way merge. It may cover what it saw when it was made, and it may
//! repeat what is there. Covering anything else would make the image depend on the stack's order.

use std::collections::BTreeMap;

use bstr::{BStr, BString, ByteSlice};

use super::{Entry, Kind, join};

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

/// What a change makes of a path, with a hard link replaced by its file.
type Versions<'a> = BTreeMap<usize, &'a Entry>;

/// The first conflict in `stack`, whose numbers are keys of `changes`.
pub fn find_conflict(changes: &BTreeMap<usize, Change<'_>>, stack: &[usize]) -> Option<Conflict> {
    let mut paths: BTreeMap<&BStr, Versions<'_>> = BTreeMap::new();
    for (&id, change) in changes {
        for &entry in &change.entries {
            let version = match &entry.kind {
                Kind::HardLink(file) => paths.get(file.as_bstr()).and_then(|file| file.get(&id)),
                _ => None,
            };
            let version = version.copied().unwrap_or(entry);
            paths.entry(entry.path.as_bstr()).or_default().insert(id, version);
        }
    }
    stack.iter().enumerate().find_map(|(height, &upper)| {
        let change = changes.get(&upper)?;
        let merge = Merge { paths: &paths, beneath: &stack[..height], saw: change.saw?, upper };
        change.entries.iter().find_map(|entry| merge.check(entry.path.as_bstr()))
    })
}

struct Merge<'a> {
    paths: &'a BTreeMap<&'a BStr, Versions<'a>>,
    beneath: &'a [usize],
    saw: &'a [usize],
    upper: usize,
}

impl Merge<'_> {
    fn check(&self, path: &BStr) -> Option<Conflict> {
        let versions = &self.paths[path];
        let new = versions[&self.upper];
        if let Some((lower, old)) = self.unseen(versions)
            && let Some(difference) = difference(old, new)
        {
            return Some(Conflict { path: path.into(), lower, upper: self.upper, difference });
        }
        if new.kind == Kind::Directory {
            return None;
        }
        let prefix = join(path, b"");
        let inside = self.paths.range::<&BStr, _>(prefix.as_bstr()..);
        inside.take_while(|(path, _)| path.starts_with(&prefix)).find_map(|(&path, versions)| {
            let (lower, _) = self.unseen(versions).filter(|(_, old)| old.kind != Kind::Whiteout)?;
            Some(Conflict { path: path.into(), lower, upper: self.upper, difference: DELETES })
        })
    }

    /// The version that lies beneath, unless the upper change saw it or its equal.
    fn unseen<'a>(&self, versions: &Versions<'a>) -> Option<(usize, &'a Entry)> {
        let top =
            |stack: &[usize]| stack.iter().rev().find_map(|id| Some((*id, *versions.get(id)?)));
        let (lower, old) = top(self.beneath)?;
        let seen = self.saw.contains(&lower)
            || top(self.saw).is_some_and(|(_, seen)| difference(seen, old).is_none());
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
