//! Writes a squashfs metadata table: one stream of records, cut into blocks that are compressed one by one.

use crate::format::blob::deflate_zlib;

pub const BLOCK_SIZE: usize = 8192;
const STORED_RAW: u16 = 0x8000;

/// The address of a record.
#[derive(Clone, Copy)]
pub struct Reference {
    /// Where the record's block starts in the table.
    pub block: u32,
    pub offset: u16,
}

#[derive(Default)]
pub struct Table {
    written: Vec<u8>,
    pending: Vec<u8>,
}

impl Table {
    /// The address that the next record will have.
    pub fn next(&self) -> Reference {
        Reference {
            block: u32::try_from(self.written.len()).expect("a table is far below 4 GiB"),
            offset: u16::try_from(self.pending.len()).expect("an open block is not full"),
        }
    }

    pub fn push(&mut self, record: &[u8]) {
        self.pending.extend(record);
        while self.pending.len() >= BLOCK_SIZE {
            self.write_block(BLOCK_SIZE);
        }
    }

    fn write_block(&mut self, length: usize) {
        let raw = &self.pending[..length];
        let zlib = deflate_zlib(raw);
        let (stored, flag) = if zlib.len() < length { (&zlib[..], 0) } else { (raw, STORED_RAW) };
        let size = u16::try_from(stored.len()).expect("a block is at most 8 KiB");
        self.written.extend((size | flag).to_le_bytes());
        self.written.extend(stored);
        self.pending.drain(..length);
    }

    pub fn finish(mut self) -> Vec<u8> {
        if !self.pending.is_empty() {
            self.write_block(self.pending.len());
        }
        self.written
    }
}
