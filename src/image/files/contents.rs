//! Reads the contents of files from where they are kept: blobs, a squashfs or the disk.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::base::byte_range::ByteRange;
use crate::format::blob::{self, IndexedBlob};
use crate::format::squashfs;
use crate::format::tree::{Kind, Node, Origin};

pub enum Contents {
    Blobs(Vec<Arc<IndexedBlob>>),
    /// The squashfs takes `size` bytes of `file`, from `offset` on.
    Squashfs {
        file: fs_err::File,
        offset: u64,
        size: u64,
        contents: squashfs::Contents,
    },
    /// The path of each entry, by the entry's number.
    Disk(Vec<PathBuf>),
}

/// Where to find the content of a regular file.
#[derive(Clone, Copy)]
pub struct FileLocation {
    pub origin: Origin,
    pub size: u64,
}

impl FileLocation {
    /// Returns `None` unless `node` is a regular file.
    pub fn from_node(node: &Node) -> Option<Self> {
        let Kind::File { size, .. } = node.kind else { return None };
        Some(Self { origin: node.origin, size })
    }
}

impl Contents {
    /// Calls `read` with each of `files`, which must all be in the same blob.
    pub fn read_each<T>(
        &self,
        files: &[FileLocation],
        read: impl Fn(ByteRange<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let entries = files.iter().map(|file| (file.origin.entry, file.size));
        match self {
            Self::Blobs(blobs) => {
                let reader = RefCell::new(blob::Reader::open(&blobs[files[0].origin.blob])?);
                let file = |entry| blob::Reader::file(&reader, entry);
                entries.map(|(entry, size)| read(ByteRange::new(&file(entry), size))).collect()
            }
            Self::Squashfs { file, offset, size, contents } => {
                let reader = contents.reader(ByteRange::new(file, u64::MAX).slice(*offset, *size)?);
                entries
                    .map(|(entry, size)| read(ByteRange::new(&reader.file(entry), size)))
                    .collect()
            }
            Self::Disk(paths) => {
                entries.map(|(entry, _)| read_from_disk(&paths[entry], &read)).collect()
            }
        }
    }

    /// The position of a file in a squashfs. Its files share blocks, so they are best read in this order.
    pub fn position(&self, file: Origin) -> Option<u64> {
        let Self::Squashfs { contents, .. } = self else { return None };
        contents.fragment_start(file.entry)
    }
}

pub fn read_from_disk<T>(path: &Path, read: impl FnOnce(ByteRange<'_>) -> Result<T>) -> Result<T> {
    let file = fs_err::File::open(path)?;
    read(ByteRange::new(&file, file.metadata()?.len()))
}
