//! A squashfs table: one stream of records, cut into blocks that are compressed one by one.

use crate::format::blob::deflate_zlib;

pub const BLOCK_SIZE: usize = 8192;
const STORED_RAW: u16 = 0x8000;

/// The address of a record.
#[derive(Clone, Copy)]
pub struct Reference {
    /// Where its block starts in the table.
    pub block: u32,
    pub offset: u16,
}

#[derive(Default)]
pub struct Table {
    closed: Vec<u8>,
    open: Vec<u8>,
}

impl Table {
    /// The address that the next record will have.
    pub fn next(&self) -> Reference {
        Reference {
            block: u32::try_from(self.closed.len()).expect("a table is far below 4 GiB"),
            offset: u16::try_from(self.open.len()).expect("an open block is not full"),
        }
    }

    pub fn push(&mut self, record: &[u8]) {
        self.open.extend(record);
        while self.open.len() >= BLOCK_SIZE {
            self.close_block(BLOCK_SIZE);
        }
    }

    fn close_block(&mut self, length: usize) {
        let raw = &self.open[..length];
        let zlib = deflate_zlib(raw);
        let (stored, flag) = if zlib.len() < length { (&zlib[..], 0) } else { (raw, STORED_RAW) };
        let size = u16::try_from(stored.len()).expect("a block is at most 8 KiB");
        self.closed.extend((size | flag).to_le_bytes());
        self.closed.extend(stored);
        self.open.drain(..length);
    }

    pub fn finish(mut self) -> Vec<u8> {
        if !self.open.is_empty() {
            self.close_block(self.open.len());
        }
        self.closed
    }
}
