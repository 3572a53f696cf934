//! Writes a blob, compressing on all cores. The bytes do not depend on how many there are.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result, ensure};

use super::gzip_member::{self, MAX_IN_FLIGHT, Member};
use super::tar_header::{self, RECORD_SIZE};
use super::{BLOCK_SIZE, Index, Position};
use crate::base::digest::Hashing;
use crate::format::tree::Entry;

/// A writer waits on rayon's pool, so it must not be used from one of that pool's threads.
pub struct Writer<W: Write> {
    blob: Hashing<W>,
    tar: Hashing<io::Sink>,
    /// The content of the member being filled.
    current: Vec<u8>,
    compressing: VecDeque<Receiver<(Vec<u8>, Member)>>,
    members: Vec<Member>,
    entries: Vec<Entry>,
    positions: Vec<Position>,
}

impl<W: Write> Writer<W> {
    pub fn new(blob: W) -> Self {
        Self {
            blob: Hashing::new(blob),
            tar: Hashing::new(io::sink()),
            current: Vec::with_capacity(BLOCK_SIZE),
            compressing: VecDeque::new(),
            members: Vec::new(),
            entries: Vec::new(),
            positions: Vec::new(),
        }
    }

    /// Adds an entry. `content` is read only for a file, whose size and digest the entry states.
    pub fn append(&mut self, entry: Entry, content: impl Read) -> Result<()> {
        self.write(&entry, content)?;
        self.entries.push(entry);
        Ok(())
    }

    /// Writes an entry without adding it to the index. The caller fills in the index's entries.
    pub(super) fn write(&mut self, entry: &Entry, mut content: impl Read) -> Result<()> {
        self.append_content(entry, &mut content)
            .with_context(|| format!("cannot pack `/{}`", entry.path))
    }

    fn append_content(&mut self, entry: &Entry, content: &mut impl Read) -> Result<()> {
        self.append_mixed(&tar_header::encode(entry)?)?;
        let mut remaining = entry.size();
        if self.current.len() as u64 + remaining > BLOCK_SIZE as u64 {
            self.finish_member()?;
        }
        let member = self.members.len() + self.compressing.len();
        self.positions.push(Position { member, offset: self.current.len() });

        while remaining > 0 {
            let piece = remaining.min(BLOCK_SIZE as u64);
            let read = content.take(piece).read_to_end(&mut self.current)?;
            ensure!(read as u64 == piece, "it is shorter than its stated size");
            remaining -= piece;
            if self.current.len() == BLOCK_SIZE {
                self.finish_member()?;
            }
        }
        self.append_mixed(tar_header::padding(entry.size()))
    }

    /// Adds bytes that no inode points at, and that may therefore be cut anywhere.
    fn append_mixed(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (fitting, rest) = bytes.split_at(bytes.len().min(BLOCK_SIZE - self.current.len()));
            self.current.extend(fitting);
            bytes = rest;
            if self.current.len() == BLOCK_SIZE {
                self.finish_member()?;
            }
        }
        Ok(())
    }

    fn finish_member(&mut self) -> Result<()> {
        if self.current.is_empty() {
            return Ok(());
        }
        let content = std::mem::replace(&mut self.current, Vec::with_capacity(BLOCK_SIZE));
        self.tar.write_all(&content)?;
        let (sender, receiver) = sync_channel(1);
        rayon::spawn(move || drop(sender.send(gzip_member::encode(&content))));
        self.compressing.push_back(receiver);
        self.write_members(MAX_IN_FLIGHT)
    }

    /// Writes members, in order, until no more than `keep` are in flight.
    fn write_members(&mut self, keep: usize) -> Result<()> {
        for receiver in self.compressing.drain(..self.compressing.len().saturating_sub(keep)) {
            let (bytes, member) = receiver.recv()?;
            self.members.push(Member { start: self.blob.size() + member.start, ..member });
            self.blob.write_all(&bytes)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Index> {
        self.append_mixed(&[0; 2 * RECORD_SIZE])?;
        self.finish_member()?;
        self.write_members(0)?;
        self.blob.flush()?;
        let (blob, size) = self.blob.digest_and_size();
        let (diff_id, _) = self.tar.digest_and_size();
        let Self { members, entries, positions, .. } = self;
        Ok(Index { blob, size, diff_id, members, entries, positions })
    }
}
