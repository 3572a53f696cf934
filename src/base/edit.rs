//! Changes to a file that keep its size, and so leave every other byte where it is.

use anyhow::Result;

use super::byte_range::ByteRange;

#[derive(Debug, PartialEq, Eq)]
pub struct Edit {
    pub offset: u64,
    pub content: Content,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Content {
    Bytes(Vec<u8>),
    Zeros {
        len: u64,
    },
    /// A copy of what the unchanged file has at `offset`.
    Copy {
        offset: u64,
        len: u64,
    },
}

impl Edit {
    pub fn bytes(offset: u64, bytes: impl Into<Vec<u8>>) -> Self {
        Self { offset, content: Content::Bytes(bytes.into()) }
    }

    pub fn zeros(range: std::ops::Range<u64>) -> Self {
        Self { offset: range.start, content: Content::Zeros { len: range.end - range.start } }
    }

    pub fn end(&self) -> u64 {
        self.offset
            + match &self.content {
                Content::Bytes(bytes) => bytes.len() as u64,
                Content::Zeros { len } | Content::Copy { len, .. } => *len,
            }
    }
}

/// Applies `edits` to `piece`, which holds the bytes of `file` from `start` on. The edits must be in
/// order, and must not overlap.
pub fn apply(edits: &[Edit], file: ByteRange<'_>, start: u64, piece: &mut [u8]) -> Result<()> {
    let end = start + piece.len() as u64;
    let first = edits.partition_point(|edit| edit.end() <= start);
    for edit in edits[first..].iter().take_while(|edit| edit.offset < end) {
        let from = edit.offset.max(start);
        let len = edit.end().min(end) - from;
        let skipped = from - edit.offset;
        let part = &mut piece[usize::try_from(from - start)?..][..usize::try_from(len)?];
        match &edit.content {
            Content::Bytes(bytes) => {
                part.copy_from_slice(&bytes[usize::try_from(skipped)?..][..part.len()]);
            }
            Content::Zeros { .. } => part.fill(0),
            Content::Copy { offset, .. } => {
                part.copy_from_slice(&file.read(offset + skipped, len)?);
            }
        }
    }
    Ok(())
}
