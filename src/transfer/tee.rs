//! Makes, writes and hashes a file's bytes side by side.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use anyhow::Result;

use super::direct::{ALIGNMENT, Direct};
use crate::digest::{Digest, Hashing};
use crate::slots::both;

const CHUNK_SIZE: usize = 2 << 20;
const QUEUED: usize = 2;

/// A buffer whose content starts at an aligned address.
struct Chunk {
    bytes: Vec<u8>,
    start: usize,
}

impl Chunk {
    fn new() -> Self {
        let bytes = Vec::<u8>::with_capacity(ALIGNMENT + CHUNK_SIZE);
        Self { start: bytes.as_ptr().align_offset(ALIGNMENT), bytes }.emptied()
    }

    fn emptied(mut self) -> Self {
        self.bytes.resize(self.start, 0);
        self
    }

    fn content(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

pub struct Tee {
    chunk: Chunk,
    full: SyncSender<Chunk>,
    /// Chunks come back, since fresh memory costs as much as the hash.
    emptied: Receiver<Chunk>,
}

/// Puts what `fill` writes into an empty file, and returns its digest.
pub fn write_hashed(file: &File, fill: impl FnOnce(&mut Tee) -> Result<()>) -> Result<Digest> {
    let (full, to_write) = sync_channel::<Chunk>(QUEUED);
    let (written, to_hash) = sync_channel::<Chunk>(QUEUED);
    let (hashed, emptied) = channel();
    let make = || {
        let mut tee = Tee { chunk: Chunk::new(), full, emptied };
        fill(&mut tee)?;
        anyhow::Ok(tee.flush()?)
    };
    let write = move || {
        let mut file = Direct::to(file);
        for chunk in to_write {
            file.append(chunk.content())?;
            written.send(chunk)?;
        }
        anyhow::Ok(())
    };
    let hash = move || {
        let mut hashing = Hashing::new(io::sink());
        for chunk in to_hash {
            hashing.write_all(chunk.content())?;
            hashed.send(chunk.emptied()).ok();
        }
        Ok(hashing.digest_and_size().0)
    };
    let (made, (written, digest)) = both(make, || both(write, hash));
    // A failed write is the cause if both have failed.
    written.and(made).and(digest)
}

impl Write for Tee {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.content().len() == CHUNK_SIZE {
            self.flush()?;
        }
        let room = CHUNK_SIZE - self.chunk.content().len();
        self.chunk.bytes.write(&bytes[..bytes.len().min(room)])
    }

    fn flush(&mut self) -> io::Result<()> {
        let next = self.emptied.try_recv().unwrap_or_else(|_| Chunk::new());
        self.full.send(std::mem::replace(&mut self.chunk, next)).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn every_length_arrives_whole_and_can_be_read_back() {
        for length in [0, 1, ALIGNMENT, CHUNK_SIZE, 9 * CHUNK_SIZE + 1] {
            let bytes = Vec::from_iter((0..=250).cycle().take(length));
            let (mut file, mut found) = (tempfile::tempfile().unwrap(), Vec::new());
            let digest = write_hashed(&file, |out| Ok(out.write_all(&bytes)?)).unwrap();
            file.read_to_end(&mut found).unwrap();
            assert!(found == bytes && digest == Digest::of(&bytes), "{length} bytes");
        }
    }

    #[test]
    fn a_failed_write_is_the_error_that_is_told() {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let error = write_hashed(&full, |out| Ok(out.write_all(&vec![0; 9 * CHUNK_SIZE])?));
        assert!(error.unwrap_err().downcast_ref().is_some_and(crate::atomic::is_full));
    }
}
