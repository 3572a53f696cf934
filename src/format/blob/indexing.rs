//! Indexes a blob that is already in imgbuild's block format. The bytes decide that, not an annotation.

use std::collections::VecDeque;
use std::io::{self, BufRead, Cursor, Read};
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result, ensure};

use super::gzip_member::{self, MAX_IN_FLIGHT, Member};
use super::tar_reader::read_entries;
use super::{BLOCK_SIZE, Index, Position};
use crate::base::digest::Digest;

/// Indexes `blob`, if its members can serve as squashfs blocks unchanged. Every member is inflated
/// and checked on the way. An error means only that the blob has to be repacked.
pub fn index(blob: impl BufRead, digest: Digest, size: u64) -> Result<Index> {
    let mut stream = Inflater::new(blob);
    let mut offsets = Vec::new();
    let (entries, diff_id) = read_entries(&mut stream, size, |_, offset, _| {
        offsets.push(offset);
        Ok(())
    })?;

    let members = stream.members;
    let mut member = 0;
    let mut member_start = 0;
    let mut positions = Vec::new();
    for (entry, offset) in entries.iter().zip(offsets) {
        while entry.size() > 0 && member_start + members[member].inflated as u64 <= offset {
            member_start += members[member].inflated as u64;
            member += 1;
        }
        let offset = if entry.size() > 0 { (offset - member_start).try_into()? } else { 0 };
        positions.push(Position { member, offset });
    }
    let index = Index { blob: digest, size, diff_id, members, entries, positions };
    for entry in 0..index.entries.len() {
        let extent = index.extent(entry);
        let blocks = index.members.get(extent.blocks.clone()).context("a file's blocks are cut")?;
        let is_aligned = blocks.is_empty() || index.positions[entry].offset == 0;
        let is_tail_inside = extent.tail.is_none_or(|tail| {
            index.members.get(tail.member).is_some_and(|member| member.inflated >= tail.bytes.end)
        });
        ensure!(
            is_aligned && is_tail_inside && blocks.iter().all(|block| block.inflated == BLOCK_SIZE),
            "a file is cut"
        );
    }
    Ok(index)
}

/// Reads the tar in a blob, and inflates the members ahead of the reader on all cores.
struct Inflater<R> {
    blob: R,
    offset: u64,
    members: Vec<Member>,
    inflating: VecDeque<Receiver<Option<Vec<u8>>>>,
    current: Cursor<Vec<u8>>,
}

impl<R: BufRead> Inflater<R> {
    fn new(blob: R) -> Self {
        Self {
            blob,
            offset: 0,
            members: Vec::new(),
            inflating: VecDeque::new(),
            current: Cursor::default(),
        }
    }

    fn advance(&mut self) -> Result<()> {
        while self.inflating.len() < MAX_IN_FLIGHT && !self.blob.fill_buf()?.is_empty() {
            let (bytes, member) = gzip_member::read(&mut self.blob)?;
            self.members.push(Member { start: self.offset + member.start, ..member });
            self.offset += bytes.len() as u64;
            let (sender, receiver) = sync_channel(1);
            let buffer = std::mem::take(self.current.get_mut());
            rayon::spawn(move || drop(sender.send(gzip_member::decode(&bytes, member, buffer))));
            self.inflating.push_back(receiver);
        }
        if let Some(next) = self.inflating.pop_front() {
            self.current = Cursor::new(next.recv()?.context("a member is damaged")?);
        }
        Ok(())
    }
}

impl<R: BufRead> BufRead for Inflater<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.current.fill_buf()?.is_empty() {
            self.advance().map_err(io::Error::other)?;
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.current.consume(amount);
    }
}

impl<R: BufRead> Read for Inflater<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.current.read(buffer)
    }
}
