//! Hashes on one core what another writes.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use anyhow::Result;

use crate::digest::{Digest, Hashing};
use crate::slots::both;

const CHUNK_SIZE: usize = 1 << 20;
const QUEUED: usize = 4;

pub struct Tee<W> {
    out: W,
    chunk: Vec<u8>,
    full: SyncSender<Vec<u8>>,
    /// Chunks come back, since fresh memory costs as much as the hash.
    emptied: Receiver<Vec<u8>>,
}

/// Sends what `fill` writes to `out`, and returns its digest.
pub fn write_hashed<W: Write>(
    out: W,
    fill: impl FnOnce(&mut Tee<W>) -> Result<()>,
) -> Result<Digest> {
    let ((full, to_hash), (hashed, emptied)) = (sync_channel::<Vec<u8>>(QUEUED), channel());
    let write = || {
        let mut tee = Tee { out, chunk: Vec::new(), full, emptied };
        fill(&mut tee)?;
        anyhow::Ok(tee.flush()?)
    };
    let hash = move || {
        let mut hashing = Hashing::new(io::sink());
        for mut chunk in to_hash {
            hashing.write_all(&chunk)?;
            chunk.clear();
            hashed.send(chunk).ok();
        }
        Ok(hashing.digest_and_size().0)
    };
    let (written, digest) = both(write, hash);
    written.and(digest)
}

impl<W: Write> Write for Tee<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == CHUNK_SIZE {
            self.flush()?;
        }
        let room = CHUNK_SIZE - self.chunk.len();
        self.chunk.write(&bytes[..bytes.len().min(room)])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.chunk)?;
        let next = self.emptied.try_recv().unwrap_or_else(|_| Vec::with_capacity(CHUNK_SIZE));
        self.full.send(std::mem::replace(&mut self.chunk, next)).map_err(io::Error::other)?;
        self.out.flush()
    }
}
