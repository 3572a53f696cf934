//! Reads single members and files out of a blob, through its index.

use std::cell::RefCell;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use libdeflater::Decompressor;

use super::{BLOCK_SIZE, Damaged, Extent, Index, IndexedBlob, Storage};
use crate::base::byte_range;

enum Source<'a> {
    File(fs_err::File),
    Memory(&'a [u8]),
}

pub struct Reader<'a> {
    index: &'a Index,
    source: Source<'a>,
    decompressor: Decompressor,
    deflated: Vec<u8>,
    /// Neighbouring small files share a member, so the last one is kept.
    inflated: Vec<u8>,
    inflated_member: Option<usize>,
}

impl<'a> Reader<'a> {
    pub fn open(blob: &'a IndexedBlob) -> Result<Self> {
        Ok(Self {
            index: &blob.index,
            source: match &blob.storage {
                Storage::File(path) => Source::File(fs_err::File::open(path)?),
                Storage::Memory(bytes) => Source::Memory(bytes),
            },
            decompressor: Decompressor::new(),
            deflated: Vec::new(),
            inflated: Vec::new(),
            inflated_member: None,
        })
    }

    /// Returns a member's raw deflate data. That of a file is checked against its CRC-32.
    pub fn deflated(&mut self, number: usize) -> Result<&[u8]> {
        let member = self.index.members[number];
        self.deflated.resize(member.deflated, 0);
        match &self.source {
            Source::File(file) => {
                let damaged = || Damaged(file.path().into());
                // A bad sector gives an error, and a file that is cut short ends early.
                file.file()
                    .read_exact_at(&mut self.deflated, member.start)
                    .with_context(damaged)?;
                ensure!(libdeflater::crc32(&self.deflated) == member.deflated_crc32, damaged());
            }
            Source::Memory(bytes) => {
                let start = usize::try_from(member.start)?;
                self.deflated.copy_from_slice(&bytes[start..start + member.deflated]);
            }
        }
        Ok(&self.deflated)
    }

    /// Returns a member's content, checked against its Adler-32.
    pub fn inflated(&mut self, number: usize) -> Result<&[u8]> {
        if self.inflated_member.take() != Some(number) {
            let member = self.index.members[number];
            self.deflated(number)?;
            self.inflated.resize(member.inflated, 0);
            let length = self.decompressor.deflate_decompress(&self.deflated, &mut self.inflated);
            ensure!(
                length.is_ok() && libdeflater::adler32(&self.inflated) == member.adler32,
                "the blob {} does not match its index",
                self.index.blob
            );
        }
        self.inflated_member = Some(number);
        Ok(&self.inflated)
    }

    /// Opens the file that is entry number `entry`, for reading at any offset.
    pub fn file(reader: &RefCell<Self>, entry: usize) -> impl byte_range::ReadAt {
        FileReader { reader, extent: reader.borrow().index.extent(entry) }
    }

    /// Copies the content of the file that is entry number `entry`.
    pub fn copy(&mut self, entry: usize, to: &mut impl Write) -> Result<()> {
        let extent = self.index.extent(entry);
        for block in extent.blocks {
            to.write_all(self.inflated(block)?)?;
        }
        if let Some(tail) = extent.tail {
            to.write_all(&self.inflated(tail.member)?[tail.bytes])?;
        }
        Ok(())
    }
}

struct FileReader<'r, 'a> {
    reader: &'r RefCell<Reader<'a>>,
    extent: Extent,
}

impl byte_range::ReadAt for FileReader<'_, '_> {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut reader = self.reader.borrow_mut();
        let Extent { blocks, tail } = &self.extent;
        let block = blocks.start + usize::try_from(offset)? / BLOCK_SIZE;
        let content = match tail {
            Some(tail) if block == blocks.end => &reader.inflated(tail.member)?[tail.bytes.clone()],
            _ => reader.inflated(block)?,
        };
        Ok(byte_range::copy_from(content, offset % BLOCK_SIZE as u64, buffer))
    }
}
