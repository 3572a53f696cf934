//! Produces, hashes and writes a file's bytes on three threads at once.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};

use anyhow::Result;
use memmap2::{Advice, MmapMut};

use super::direct_io::DirectWriter;
use crate::base::digest::{Digest, Hashing};
use crate::base::parallel::join;

/// A chunk is one huge page.
const CHUNK_SIZE: usize = 2 << 20;
/// This queue is always full, and more chunks cost more to map than they save.
const HASH_QUEUE_LENGTH: usize = 2;
/// This queue lets hashing go on while a sync holds up the disk. It stays empty with a fast disk.
const DISK_QUEUE_LENGTH: usize = 16;

/// A buffer that is aligned as direct writes need.
struct Chunk {
    memory: MmapMut,
    filled: usize,
}

impl Chunk {
    fn new() -> io::Result<Self> {
        let memory = MmapMut::map_anon(CHUNK_SIZE)?;
        // A disk takes one piece of memory much faster than 512 scattered ones.
        memory.advise(Advice::HugePage).ok();
        Ok(Self { memory, filled: 0 })
    }

    fn content(&self) -> &[u8] {
        &self.memory[..self.filled]
    }
}

/// Collects bytes into chunks, and sends each full one on to be hashed and written.
pub struct ChunkWriter {
    chunk: Chunk,
    full: SyncSender<Chunk>,
    /// Written chunks come back for reuse, since fresh memory costs as much as the hash.
    emptied: Receiver<Chunk>,
}

/// Puts what `fill` writes into an empty file, and returns its digest.
pub fn write_hashed(
    file: &File,
    fill: impl FnOnce(&mut ChunkWriter) -> Result<()>,
) -> Result<Digest> {
    let (full, to_hash) = sync_channel::<Chunk>(HASH_QUEUE_LENGTH);
    let (hashed, to_write) = sync_channel::<Chunk>(DISK_QUEUE_LENGTH);
    let (written, emptied) = channel();
    let produce = || {
        let mut writer = ChunkWriter { chunk: Chunk::new()?, full, emptied };
        fill(&mut writer)?;
        anyhow::Ok(writer.flush()?)
    };
    let hash = move || {
        let mut hashing = Hashing::new(io::sink());
        for chunk in to_hash {
            hashing.write_all(chunk.content())?;
            hashed.send(chunk)?;
        }
        let (digest, _) = hashing.digest_and_size();
        Ok(digest)
    };
    let write = move || {
        let mut file = DirectWriter::new(file);
        for chunk in to_write {
            file.append(chunk.content())?;
            written.send(Chunk { filled: 0, ..chunk }).ok();
        }
        anyhow::Ok(())
    };
    let (produced, (written, digest)) = join(produce, || join(write, hash));
    // A failed write also makes the other two fail, so its error comes first.
    written.and(produced).and(digest)
}

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.filled == CHUNK_SIZE {
            self.flush()?;
        }
        let Chunk { memory, filled } = &mut self.chunk;
        let written = (&mut memory[*filled..]).write(bytes)?;
        *filled += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        let next = self.emptied.try_recv().or_else(|_| Chunk::new())?;
        self.full.send(std::mem::replace(&mut self.chunk, next)).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    const MORE_THAN_THE_QUEUES: usize = 2 * (HASH_QUEUE_LENGTH + DISK_QUEUE_LENGTH) * CHUNK_SIZE;

    #[test]
    fn every_length_arrives_whole_and_can_be_read_back() {
        for length in [0, 1, 4096, CHUNK_SIZE, MORE_THAN_THE_QUEUES + 1] {
            let bytes: Vec<_> = (0..=250).cycle().take(length).collect();
            let mut file = tempfile::tempfile().unwrap();
            let mut found = Vec::new();
            let digest = write_hashed(&file, |out| Ok(out.write_all(&bytes)?)).unwrap();
            file.read_to_end(&mut found).unwrap();
            assert!(found == bytes && digest == Digest::from_content(&bytes), "{length} bytes");
        }
    }

    #[test]
    fn a_failed_write_is_the_error_that_is_told() {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let error = write_hashed(&full, |out| Ok(out.write_all(&vec![0; MORE_THAN_THE_QUEUES])?));
        assert!(
            error
                .unwrap_err()
                .downcast_ref()
                .is_some_and(crate::system::atomic_file::is_out_of_space)
        );
    }
}
