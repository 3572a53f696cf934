//! The metadata of a file system: what a stack of layers adds up to.
//!
//! One tree feeds the squashfs writer, the unpacker and the difference that becomes a step's output.
//! It holds no content, only the [`Origin`] at which each file's content lies.

mod conflict;
mod diff;
mod entry;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bstr::{BStr, BString, ByteSlice};

pub use conflict::{Change, find_conflict};
pub use diff::diff;
pub use entry::{EPOCH, Entry, Kind, Meta, is_inside, join, normalize, split};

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
    pub children: BTreeMap<BString, Node>,
}

impl Node {
    fn new(meta: Meta, kind: Kind, origin: Origin) -> Self {
        Self { meta, kind, origin, placed_by: origin.layer, children: BTreeMap::new() }
    }

    pub fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }

    /// Drops all that layers before `layer` put here, and says whether anything is left.
    fn keep_only(&mut self, layer: usize) -> bool {
        self.children.retain(|_, child| child.keep_only(layer));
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
        entries.iter().enumerate().try_for_each(|(number, entry)| {
            self.apply_entry(entry, Origin { layer, entry: number })
                .with_context(|| format!("cannot apply the layer's entry `/{}`", entry.path))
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
        let parent = self.make_folder(folder, origin)?;
        match parent.children.get_mut(name) {
            Some(old) if old.is_directory() && node.is_directory() => {
                (old.meta, old.origin, old.placed_by) = (node.meta, origin, origin.layer);
            }
            _ => drop(parent.children.insert(name.into(), node)),
        }
        Ok(())
    }

    /// Deletes what lower layers have at `name` in `folder`, or in all of `folder`.
    fn delete(&mut self, folder: &[u8], name: Option<&BStr>, layer: usize) -> Result<()> {
        let names = self.resolve(folder)?;
        let folder =
            names.iter().try_fold(&mut self.root, |node, name| node.children.get_mut(name));
        match (folder, name) {
            (None, _) => {}
            (Some(folder), None) => drop(folder.keep_only(layer)),
            (Some(folder), Some(name)) => {
                if folder.children.get_mut(name).is_some_and(|node| !node.keep_only(layer)) {
                    folder.children.remove(name);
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
            node = node.children.entry(name).or_insert_with(implied);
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
