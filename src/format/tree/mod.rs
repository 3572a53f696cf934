//! The metadata of a file system: what a stack of layers adds up to.
//!
//! One tree feeds the squashfs writer, the unpacker and the difference that becomes a step's output.
//! It holds no content, only the [`Origin`] at which each file's content lies.

mod children;
mod conflict;
mod diff;
mod entry;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bstr::{BStr, BString, ByteSlice};

pub use conflict::{Change, find_conflict};
pub use diff::diff;
pub use entry::{EPOCH, Entry, Kind, Meta};

use crate::base::image_path::{join, split};
use children::Children;

/// Linux's limit on the symbolic links followed in one lookup.
const MAX_LINKS: usize = 40;
/// Trees are walked by recursion, so their depth is bounded.
const MAX_DEPTH: usize = 256;

/// The entry that made a node. Hard links share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub layer: usize,
    pub entry: usize,
}

/// Its kind is never a hard link or a deletion: those are resolved when a layer is applied.
#[derive(Clone, Debug)]
pub struct Node {
    pub meta: Meta,
    pub kind: Kind,
    pub origin: Origin,
    /// The layer that put it at its path. A hard link's file may come from a lower one.
    placed_by: usize,
    pub children: Children,
}

impl Node {
    fn new(meta: Meta, kind: Kind, origin: Origin) -> Self {
        Self { meta, kind, origin, placed_by: origin.layer, children: Children::default() }
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory)
    }

    /// Drops all that layers before `layer` put here, and says whether anything is left.
    fn keep_only(&mut self, layer: usize) -> bool {
        if self.is_directory() {
            self.children.edit().retain(|_, child| child.keep_only(layer));
        }
        self.placed_by == layer || !self.children.is_empty()
    }
}

#[derive(Clone, Debug)]
pub struct Tree {
    pub root: Node,
    layers: usize,
}

impl Tree {
    /// The tree that `layers` give, lowest first, by the rules of the OCI layer specification.
    pub fn of<'a>(layers: impl IntoIterator<Item = &'a [Entry]>) -> Result<Self> {
        let root = Node::new(Meta::new(0o755), Kind::Directory, Origin::default());
        let mut tree = Self { root, layers: 0 };
        for layer in layers {
            tree.apply(layer)?;
        }
        Ok(tree)
    }

    pub fn apply(&mut self, entries: &[Entry]) -> Result<()> {
        let layer = self.layers;
        self.layers += 1;
        let mut entries = entries.iter().enumerate().peekable();
        while let Some((number, entry)) = entries.next() {
            self.apply_entry(entry, Origin { layer, entry: number })
                .with_context(|| format!("cannot apply the layer's entry `/{}`", entry.path))?;
            // Most entries are files that follow one of the same folder, which is looked up once.
            let folder = split(&entry.path).0;
            let is_beside = |(_, next): &(usize, &Entry)| {
                let (its_folder, name) = split(&next.path);
                matches!(next.kind, Kind::File { .. }) && its_folder == folder && !name.is_empty()
            };
            if !matches!(entry.kind, Kind::Whiteout | Kind::Opaque)
                && entries.peek().is_some_and(is_beside)
                && let Some(siblings) = self.plain_folder(folder)
            {
                while let Some((entry, file)) = entries.next_if(is_beside) {
                    let node = Node::new(file.meta, file.kind.clone(), Origin { layer, entry });
                    siblings.insert(split(&file.path).1.into(), node);
                }
            }
        }
        Ok(())
    }

    /// What the folder at `path` holds, if it is there and no link leads to it.
    fn plain_folder(&mut self, path: &[u8]) -> Option<&mut BTreeMap<BString, Node>> {
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        names.try_fold(self.root.children.edit(), |siblings, name| {
            let node = siblings.get_mut(name.as_bstr()).filter(|node| node.is_directory())?;
            Some(node.children.edit())
        })
    }

    fn apply_entry(&mut self, entry: &Entry, origin: Origin) -> Result<()> {
        let (folder, name) = split(&entry.path);
        let node = match &entry.kind {
            Kind::Opaque => return self.delete(&entry.path, None, origin.layer),
            Kind::Whiteout => return self.delete(folder, Some(name), origin.layer),
            Kind::HardLink(target) => {
                let target = self.get(target).filter(|node| !node.is_directory());
                let target = target.context("it is a hard link to a file that is not there")?;
                Node { placed_by: origin.layer, ..target.clone() }
            }
            kind => Node::new(entry.meta, kind.clone(), origin),
        };
        if name.is_empty() {
            ensure!(node.is_directory(), "the root must be a folder");
            self.root.meta = node.meta;
            return Ok(());
        }
        let siblings = self.make_folder(folder, origin)?.children.edit();
        match siblings.get_mut(name) {
            Some(old) if old.is_directory() && node.is_directory() => {
                (old.meta, old.origin, old.placed_by) = (node.meta, origin, origin.layer);
            }
            _ => drop(siblings.insert(name.into(), node)),
        }
        Ok(())
    }

    /// Deletes what lower layers have at `name` in `folder`, or in all of `folder`.
    fn delete(&mut self, folder: &[u8], name: Option<&BStr>, layer: usize) -> Result<()> {
        let names = self.resolve(folder)?;
        let folder =
            names.iter().try_fold(&mut self.root, |node, name| node.children.edit().get_mut(name));
        match (folder, name) {
            (None, _) => {}
            (Some(folder), None) => drop(folder.keep_only(layer)),
            (Some(folder), Some(name)) => {
                let siblings = folder.children.edit();
                if siblings.get_mut(name).is_some_and(|node| !node.keep_only(layer)) {
                    siblings.remove(name);
                }
            }
        }
        Ok(())
    }

    fn make_folder(&mut self, path: &[u8], origin: Origin) -> Result<&mut Node> {
        let names = self.resolve(path)?;
        ensure!(names.len() < MAX_DEPTH, "it lies more than {MAX_DEPTH} folders deep");
        let mut node = &mut self.root;
        for name in names {
            let implied = || Node::new(Meta::new(0o755), Kind::Directory, origin);
            node = node.children.edit().entry(name).or_insert_with(implied);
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
        let mut pending = Vec::from_iter(self.root.children.values().rev());
        std::iter::from_fn(move || {
            pending.pop().inspect(|node| pending.extend(node.children.values().rev()))
        })
    }

    /// Every node but the root, with its path. A folder comes before what it holds.
    pub fn walk(&self) -> impl Iterator<Item = (BString, &Node)> {
        let mut open = vec![(BString::default(), self.root.children.iter())];
        std::iter::from_fn(move || {
            loop {
                let (folder, children) = open.last_mut()?;
                let Some((name, node)) = children.next() else {
                    open.pop();
                    continue;
                };
                let path = join(folder, name);
                if node.is_directory() {
                    open.push((path.clone(), node.children.iter()));
                }
                return Some((path, node));
            }
        })
    }
}

#[cfg(test)]
pub mod tests;
