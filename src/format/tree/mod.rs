//! The metadata of a file system: what a stack of blobs adds up to.
//!
//! One tree feeds the squashfs writer, the unpacker and the difference that becomes a step's output.
//! It holds no content, only the [`Origin`] at which each file's content lies.

mod children;
mod conflict;
mod diff;
mod entry;
mod owner_and_time;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bstr::{BStr, BString, ByteSlice};

pub use conflict::{Change, find_conflict};
pub use diff::diff;
pub use entry::{Entry, Kind};
pub use owner_and_time::{EPOCH, Meta};

use crate::base::image_path::{join, split};
use children::Children;

/// Linux's limit on the symbolic links followed in one lookup.
const MAX_LINKS: usize = 40;
/// Trees are walked by recursion, so their depth is bounded.
const MAX_DEPTH: usize = 256;

/// The blob and the entry that a node came from, by their numbers. Hard links share one origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub blob: usize,
    pub entry: usize,
}

/// One path of a tree. It is never a hard link or a deletion: applying a blob resolves those.
#[derive(Clone, Debug)]
pub struct Node {
    pub meta: Meta,
    pub kind: Kind,
    pub origin: Origin,
    /// The blob that put the node at its path. A hard link's file may come from a lower blob.
    placed_by: usize,
    pub children: Children,
}

impl Node {
    fn new(meta: Meta, kind: Kind, origin: Origin) -> Self {
        Self { meta, kind, origin, placed_by: origin.blob, children: Children::default() }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory)
    }

    /// Drops all that blobs below `blob` put here. Returns whether anything is left.
    fn retain_from_blob(&mut self, blob: usize) -> bool {
        if self.is_directory() {
            self.children.make_mut().retain(|_, child| child.retain_from_blob(blob));
        }
        self.placed_by == blob || !self.children.is_empty()
    }
}

#[derive(Clone, Debug)]
pub struct Tree {
    pub root: Node,
    blob_count: usize,
}

impl Tree {
    /// Applies `blobs`, lowest first, to an empty tree, by the rules of the OCI layer specification.
    pub fn from_blobs<'a>(blobs: impl IntoIterator<Item = &'a [Entry]>) -> Result<Self> {
        let root = Node::new(Meta::new(0o755), Kind::Directory, Origin::default());
        let mut tree = Self { root, blob_count: 0 };
        for entries in blobs {
            tree.apply(entries)?;
        }
        Ok(tree)
    }

    /// Applies the entries of one more blob.
    pub fn apply(&mut self, entries: &[Entry]) -> Result<()> {
        let blob_number = self.blob_count;
        self.blob_count += 1;
        let origin = |entry| Origin { blob: blob_number, entry };
        let mut entries = entries.iter().enumerate().peekable();
        while let Some((number, entry)) = entries.next() {
            self.apply_entry(entry, origin(number))
                .with_context(|| format!("cannot apply the layer's entry `/{}`", entry.path))?;
            // Most entries are files that follow a sibling, so their folder is looked up only once.
            let (folder, _) = split(&entry.path);
            let is_sibling_file = |(_, next): &(usize, &Entry)| {
                let (next_folder, name) = split(&next.path);
                matches!(next.kind, Kind::File { .. }) && next_folder == folder && !name.is_empty()
            };
            if !matches!(entry.kind, Kind::Whiteout | Kind::Opaque)
                && entries.peek().is_some_and(is_sibling_file)
                && let Some(siblings) = self.children_of_real_folder(folder)
            {
                while let Some((number, file)) = entries.next_if(is_sibling_file) {
                    let (_, name) = split(&file.path);
                    let node = Node::new(file.meta, file.kind.clone(), origin(number));
                    siblings.insert(name.into(), node);
                }
            }
        }
        Ok(())
    }

    /// Returns the children of the folder at `path`, if it exists and the path has no symbolic link.
    fn children_of_real_folder(&mut self, path: &[u8]) -> Option<&mut BTreeMap<BString, Node>> {
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(self.root.children.make_mut(), |siblings, name| {
            let node = siblings.get_mut(name.as_bstr()).filter(|node| node.is_directory())?;
            Some(node.children.make_mut())
        })
    }

    fn apply_entry(&mut self, entry: &Entry, origin: Origin) -> Result<()> {
        let (folder, name) = split(&entry.path);
        let node = match &entry.kind {
            Kind::Opaque => return self.delete(&entry.path, None, origin.blob),
            Kind::Whiteout => return self.delete(folder, Some(name), origin.blob),
            Kind::HardLink(target) => {
                let target = self.get(target).filter(|node| !node.is_directory());
                let target = target.context("it is a hard link to a file that is not there")?;
                Node { placed_by: origin.blob, ..target.clone() }
            }
            kind => Node::new(entry.meta, kind.clone(), origin),
        };
        if name.is_empty() {
            ensure!(node.is_directory(), "the root must be a folder");
            self.root.meta = node.meta;
            return Ok(());
        }
        let siblings = self.make_folder(folder, origin)?.children.make_mut();
        match siblings.get_mut(name) {
            Some(old) if old.is_directory() && node.is_directory() => {
                old.meta = node.meta;
                old.origin = origin;
                old.placed_by = origin.blob;
            }
            _ => {
                siblings.insert(name.into(), node);
            }
        }
        Ok(())
    }

    /// Deletes what the blobs below `blob` have at `name` in `folder`, or in all of `folder`.
    fn delete(&mut self, folder: &[u8], name: Option<&BStr>, blob: usize) -> Result<()> {
        let names = self.resolve(folder)?;
        let folder = names
            .iter()
            .try_fold(&mut self.root, |node, name| node.children.make_mut().get_mut(name));
        let Some(folder) = folder else { return Ok(()) };
        if let Some(name) = name {
            let siblings = folder.children.make_mut();
            if siblings.get_mut(name).is_some_and(|node| !node.retain_from_blob(blob)) {
                siblings.remove(name);
            }
        } else {
            folder.retain_from_blob(blob);
        }
        Ok(())
    }

    fn make_folder(&mut self, path: &[u8], origin: Origin) -> Result<&mut Node> {
        let names = self.resolve(path)?;
        ensure!(names.len() < MAX_DEPTH, "it lies more than {MAX_DEPTH} folders deep");
        let mut node = &mut self.root;
        for name in names {
            let implied = || Node::new(Meta::new(0o755), Kind::Directory, origin);
            node = node.children.make_mut().entry(name).or_insert_with(implied);
            ensure!(node.is_directory(), "a part of its path is not a folder");
        }
        Ok(node)
    }

    /// The components of `path` once symbolic links are followed, as a process confined to this
    /// root would follow them. The path need not exist.
    fn resolve(&self, path: &[u8]) -> Result<Vec<BString>> {
        let mut pending: Vec<&[u8]> = path.rsplit_str("/").collect();
        let mut walked: Vec<(&[u8], Option<&Node>)> = Vec::new();
        let mut links = 0;
        while let Some(name) = pending.pop() {
            match name {
                b"" | b"." => continue,
                b".." => {
                    walked.pop();
                    continue;
                }
                _ => {}
            }
            let parent = walked.last().map_or(Some(&self.root), |(_, node)| *node);
            let node = parent.and_then(|parent| parent.children.get(name.as_bstr()));
            let Some(Kind::Symlink(target)) = node.map(|node| &node.kind) else {
                walked.push((name, node));
                continue;
            };
            links += 1;
            if links > MAX_LINKS {
                bail!("its path has a loop of symbolic links");
            }
            if target.starts_with(b"/") {
                walked.clear();
            }
            pending.extend(target.rsplit_str("/"));
        }
        Ok(walked.into_iter().map(|(name, _)| name.into()).collect())
    }

    /// Where `path` really is, once symbolic links are followed.
    pub fn real_path(&self, path: impl AsRef<[u8]>) -> Result<BString> {
        Ok(bstr::join("/", self.resolve(path.as_ref())?).into())
    }

    /// The node at `path`, following a symbolic link there too.
    pub fn follow(&self, path: impl AsRef<[u8]>) -> Option<&Node> {
        let names = self.resolve(path.as_ref()).ok()?;
        names.iter().try_fold(&self.root, |node, name| node.children.get(name))
    }

    /// The node at `path`, which may itself be a symbolic link.
    pub fn get(&self, path: impl AsRef<[u8]>) -> Option<&Node> {
        let (folder, name) = split(path.as_ref());
        self.follow(folder)?.children.get(name)
    }

    /// The nodes of [`Self::walk`], without the cost of their paths.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        let mut pending: Vec<_> = self.root.children.values().rev().collect();
        std::iter::from_fn(move || {
            let node = pending.pop()?;
            pending.extend(node.children.values().rev());
            Some(node)
        })
    }

    /// Every node but the root, with its path. A folder comes before what it holds.
    pub fn walk(&self) -> impl Iterator<Item = (BString, &Node)> {
        let mut ancestors = vec![(BString::default(), self.root.children.iter())];
        std::iter::from_fn(move || {
            loop {
                let (folder, children) = ancestors.last_mut()?;
                let Some((name, node)) = children.next() else {
                    ancestors.pop();
                    continue;
                };
                let path = join(folder, name);
                if node.is_directory() {
                    ancestors.push((path.clone(), node.children.iter()));
                }
                return Some((path, node));
            }
        })
    }
}

#[cfg(test)]
pub mod tests;
