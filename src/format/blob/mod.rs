//! Blobs, which the OCI spec calls layers. Each is an ordinary `tar+gzip` whose gzip members are also
//! squashfs blocks, so that a file is compressed only once.
//!
//! Each whole block of a file is a member of its own. Headers, padding, small files and tails are
//! packed into mixed members, and no tail is cut in two. `docs/design/formats.md` has the bytes.

mod damaged;
mod gzip_member;
mod indexing;
mod reader;
mod repack;
mod rewrite;
mod split;
mod stack;
mod tar_header;
mod tar_reader;
mod writer;

use std::path::PathBuf;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub use damaged::Damaged;
pub use gzip_member::{Member, deflate_zlib};
pub use indexing::index;
pub use reader::Reader;
pub use repack::repack;
pub use rewrite::EditedFile;
pub use split::{link_duplicates, split_by_gpu, split_by_size};
pub use stack::BlobStack;
pub use writer::Writer;

use crate::base::digest::{Digest, Hashing};
use crate::format::tree::{Entry, Kind};

/// The squashfs block size, and so the most that a member holds.
pub const BLOCK_SIZE: usize = 128 * 1024;
/// Neighbouring files share members, so a thread that reads files takes a run of them.
pub const FILES_PER_TASK: usize = 64;
const MAX_FILE_IN_MEMORY: u64 = 64 << 20;

/// Where an entry's content starts in the uncompressed stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub member: usize,
    pub offset: usize,
}

/// Where a file's content lies.
pub struct Extent {
    /// The members that hold the file's whole blocks.
    pub blocks: std::ops::Range<usize>,
    pub tail: Option<Tail>,
}

/// The part of a file after its last whole block.
pub struct Tail {
    pub member: usize,
    pub bytes: std::ops::Range<usize>,
}

/// A blob's table of contents, through which any one file can be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub blob: Digest,
    pub size: u64,
    /// The digest of the uncompressed tar.
    pub diff_id: Digest,
    pub members: Vec<Member>,
    pub entries: Vec<Entry>,
    /// Each entry has one position.
    positions: Vec<Position>,
}

impl Index {
    /// Returns where an entry's content lies. The extent is empty for anything but a file.
    pub fn extent(&self, entry: usize) -> Extent {
        let Position { member, offset } = self.positions[entry];
        let size = usize::try_from(self.entries[entry].size()).expect("imgbuild is 64-bit");
        let blocks = member..member + size / BLOCK_SIZE;
        let bytes = offset..offset + size % BLOCK_SIZE;
        let tail = (!bytes.is_empty()).then_some(Tail { member: blocks.end, bytes });
        Extent { blocks, tail }
    }
}

pub enum Storage {
    File(PathBuf),
    Memory(Vec<u8>),
}

/// A blob's bytes together with their index.
pub struct IndexedBlob {
    pub index: Index,
    pub storage: Storage,
}

impl IndexedBlob {
    /// Writes a small blob in memory. Each entry comes with its content, which only a file has.
    pub fn in_memory(entries: &[(Entry, Vec<u8>)]) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        let mut writer = Writer::new(&mut bytes);
        for (entry, content) in entries {
            writer.append(entry.clone(), content.as_slice())?;
        }
        let index = writer.finish()?;
        Ok(Self { index, storage: Storage::Memory(bytes) })
    }

    /// Returns a copy of the index with the digest of every file filled in.
    pub fn hashed_index(&self) -> anyhow::Result<Index> {
        let mut index = self.index.clone();
        index.entries.par_chunks_mut(FILES_PER_TASK).enumerate().try_for_each(
            |(chunk, entries)| {
                let mut reader = Reader::open(self)?;
                for (number, entry) in (chunk * FILES_PER_TASK..).zip(entries) {
                    if let Kind::File { digest, .. } = &mut entry.kind {
                        let mut hashing = Hashing::new(std::io::sink());
                        reader.copy(number, &mut hashing)?;
                        (*digest, _) = hashing.digest_and_size();
                    }
                }
                anyhow::Ok(())
            },
        )?;
        Ok(index)
    }
}

#[cfg(test)]
pub mod tests;
