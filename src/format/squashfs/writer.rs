//! Writes a stack of blobs as a gzip squashfs 4.0, copying their compressed bytes.

use std::io::Write;

use anyhow::Result;

use super::data::Data;
use super::metadata::Table;
use super::{ABSENT, FLAG_NO_XATTRS, PADDING, SUPERBLOCK_SIZE, ZLIB, inodes, metadata, pack};
use crate::format::blob::{BLOCK_SIZE, BlobStack};
use crate::format::tree::EPOCH;

/// A squashfs that is laid out in full before it is written, so that it can be written and hashed in one pass.
pub struct Squashfs<'a> {
    stack: &'a BlobStack,
    superblock: Vec<u8>,
    data: Data,
    trailer: Trailer,
}

impl<'a> Squashfs<'a> {
    pub fn new(stack: &'a BlobStack) -> Result<Self> {
        let data = Data::place(stack, SUPERBLOCK_SIZE)?;
        let tables = inodes::encode(stack, &data)?;

        // The kernel finds each table's end from the next one's start, so keep this order with no gaps.
        let mut trailer = Trailer { start: data.end, bytes: Vec::new() };
        let inode_table = trailer.append(&tables.inodes);
        let directory_table = trailer.append(&tables.directories);
        let fragments: Vec<_> = data
            .fragments
            .iter()
            .flat_map(|block| pack![block.start, block.size_field, 0u32])
            .collect();
        let fragment_table = trailer.append_lookup(&fragments);
        let ids: Vec<_> = tables.ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        let id_table = trailer.append_lookup(&ids);
        let used = trailer.position();
        let length = used.next_multiple_of(PADDING);
        trailer.bytes.resize(usize::try_from(length - trailer.start)?, 0);

        let superblock = pack![
            u32::from_le_bytes(*b"hsqs"),
            tables.inode_count,
            EPOCH,
            u32::try_from(BLOCK_SIZE)?,
            u32::try_from(data.fragments.len())?,
            ZLIB,
            u16::try_from(BLOCK_SIZE.ilog2())?,
            FLAG_NO_XATTRS,
            u16::try_from(tables.ids.len())?,
            4u16,
            0u16,
            tables.root,
            used,
            id_table,
            ABSENT,
            inode_table,
            directory_table,
            fragment_table,
            ABSENT,
        ];
        Ok(Self { stack, superblock, data, trailer })
    }

    pub fn size(&self) -> u64 {
        self.trailer.position()
    }

    pub fn write(&self, out: &mut impl Write) -> Result<()> {
        out.write_all(&self.superblock)?;
        self.data.copy(self.stack, out)?;
        Ok(out.write_all(&self.trailer.bytes)?)
    }
}

/// The tables that follow the data.
struct Trailer {
    start: u64,
    bytes: Vec<u8>,
}

impl Trailer {
    pub(super) fn position(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn append(&mut self, bytes: &[u8]) -> u64 {
        let position = self.position();
        self.bytes.extend(bytes);
        position
    }

    /// Appends metadata blocks and then the list of their positions. Returns where the list is.
    fn append_lookup(&mut self, records: &[u8]) -> u64 {
        let mut positions = Vec::new();
        for chunk in records.chunks(metadata::BLOCK_SIZE) {
            let mut table = Table::default();
            table.push(chunk);
            positions.extend(self.append(&table.finish()).to_le_bytes());
        }
        self.append(&positions)
    }
}
