//! One path of a blob, with everything about it but its content.

use bstr::BString;
use serde::{Deserialize, Serialize};

use super::Meta;
use crate::base::digest::Digest;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    File {
        size: u64,
        digest: Digest,
    },
    Symlink(BString),
    CharDevice {
        major: u32,
        minor: u32,
    },
    BlockDevice {
        major: u32,
        minor: u32,
    },
    Fifo,
    /// Another name for the file at this path.
    HardLink(BString),
    /// Deletes the path from the blobs below.
    Whiteout,
    /// Deletes what the blobs below have in this folder.
    Opaque,
}

impl Kind {
    /// A file whose content has not been read.
    pub fn unhashed_file(size: u64) -> Self {
        Self::File { size, digest: [0; 32].into() }
    }

    pub fn is_unhashed(&self) -> bool {
        *self == Self::unhashed_file(self.size())
    }

    /// The size of a file's content, and 0 for anything else.
    pub fn size(&self) -> u64 {
        match *self {
            Self::File { size, .. } => size,
            _ => 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The path is relative to the root, with no `.`, `..` or empty component. The root's own is empty.
    pub path: BString,
    pub meta: Meta,
    pub kind: Kind,
}

impl Entry {
    pub fn new(path: impl Into<BString>, mode: u32, kind: Kind) -> Self {
        Self { path: path.into(), meta: Meta::new(mode), kind }
    }

    pub fn file(path: impl Into<BString>, mode: u32, content: &[u8]) -> Self {
        let kind = Kind::File { size: content.len() as u64, digest: Digest::from_content(content) };
        Self::new(path, mode, kind)
    }

    pub fn size(&self) -> u64 {
        self.kind.size()
    }
}
