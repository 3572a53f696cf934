//! Blobs that lie on top of each other, and the tree that they add up to.

use std::sync::Arc;

use super::reader::Reader;
use super::{IndexedBlob, MAX_FILE_IN_MEMORY};
use crate::format::tree::{Kind, Tree};

/// Blobs, lowest first, and the tree that they add up to.
#[derive(Clone)]
pub struct BlobStack {
    pub blobs: Vec<Arc<IndexedBlob>>,
    pub tree: Tree,
}

impl BlobStack {
    pub fn new(lowest_first: Vec<Arc<IndexedBlob>>) -> anyhow::Result<Self> {
        let tree = Tree::from_blobs(lowest_first.iter().map(|blob| blob.index.entries.as_slice()))?;
        Ok(Self { blobs: lowest_first, tree })
    }

    pub fn push(&mut self, blob: impl Into<Arc<IndexedBlob>>) -> anyhow::Result<()> {
        let blob = blob.into();
        self.tree.apply(&blob.index.entries)?;
        self.blobs.push(blob);
        Ok(())
    }

    /// Reads the file at `path`, if there is one and it is small enough to hold in memory.
    pub fn read(&self, path: impl AsRef<[u8]>) -> anyhow::Result<Option<Vec<u8>>> {
        let Some(node) = self.tree.follow(path) else { return Ok(None) };
        if !matches!(node.kind, Kind::File { size, .. } if size <= MAX_FILE_IN_MEMORY) {
            return Ok(None);
        }
        let mut content = Vec::new();
        Reader::open(&self.blobs[node.origin.blob])?.copy(node.origin.entry, &mut content)?;
        Ok(Some(content))
    }
}
