//! A file that is being downloaded. It is hashed as it grows, and another thread may read along.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::base::digest::{Digest, Hashing};

/// What a download tells its [`TailReader`]. If the channel closes before [`Progress::Stored`],
/// the bytes that were read are invalid.
pub enum Progress {
    Started(File),
    GrewTo(u64),
    /// The file matches its digest, and is in the store.
    Stored,
}

pub struct PartialFile<'f> {
    file: &'f File,
    hashing: Hashing<io::Sink>,
    progress: Option<Sender<Progress>>,
}

impl<'f> PartialFile<'f> {
    /// Hashes what `file` already holds, so that a download can continue after it.
    pub fn new(mut file: &'f File, progress: Option<Sender<Progress>>) -> io::Result<Self> {
        let mut partial = Self { file, hashing: Hashing::new(io::sink()), progress };
        file.rewind()?;
        io::copy(&mut BufReader::with_capacity(1 << 17, file), &mut partial.hashing)?;
        partial.notify(Progress::Started(file.try_clone()?));
        partial.notify(Progress::GrewTo(partial.size()));
        Ok(partial)
    }

    pub fn size(&self) -> u64 {
        self.hashing.size()
    }

    pub fn digest_and_size(&self) -> (Digest, u64) {
        self.hashing.clone().digest_and_size()
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.size())?;
        self.hashing.write_all(bytes)?;
        self.notify(Progress::GrewTo(self.size()));
        Ok(())
    }

    /// Empties the file. A reader that may have seen the discarded bytes is disconnected.
    pub fn truncate(&mut self) -> io::Result<()> {
        if self.size() > 0 {
            self.hashing = Hashing::new(io::sink());
            self.progress = None;
        }
        self.file.set_len(0)
    }

    /// Returns the channel to the reader, unless [`Self::truncate`] has disconnected it.
    pub fn into_progress(self) -> Option<Sender<Progress>> {
        self.progress
    }

    fn notify(&self, progress: Progress) {
        if let Some(sender) = &self.progress {
            // The reader may have stopped.
            sender.send(progress).ok();
        }
    }
}

/// Reads a download while it grows, like `tail -f`. It reaches the end of the file only once the
/// download is known to match its digest.
pub struct TailReader {
    progress: Receiver<Progress>,
    file: Option<File>,
    offset: u64,
    length: u64,
    is_stored: bool,
}

impl TailReader {
    pub fn new() -> (Sender<Progress>, Self) {
        let (sender, progress) = channel();
        (sender, Self { progress, file: None, offset: 0, length: 0, is_stored: false })
    }
}

impl Read for TailReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.offset >= self.length && !self.is_stored {
            match self.progress.recv().map_err(io::Error::other)? {
                Progress::Started(file) => self.file = Some(file),
                Progress::GrewTo(length) => self.length = length,
                Progress::Stored => self.is_stored = true,
            }
        }
        let available = self.length.saturating_sub(self.offset);
        let count = usize::try_from(available).unwrap_or(usize::MAX).min(buffer.len());
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        file.read_exact_at(&mut buffer[..count], self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

impl Seek for TailReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(offset) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.offset = offset;
        Ok(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns what a reader gets when `download` completes a file that already holds "one ".
    fn read_along(download: impl FnOnce(&mut PartialFile<'_>)) -> io::Result<String> {
        let (sender, reader) = TailReader::new();
        let mut file = tempfile::tempfile()?;
        file.write_all(b"one ")?;
        let mut partial = PartialFile::new(&file, Some(sender))?;
        download(&mut partial);
        assert_eq!(partial.digest_and_size(), (Digest::from_content("one two"), 7));
        if let Some(sender) = partial.into_progress() {
            sender.send(Progress::Stored).unwrap();
        }
        io::read_to_string(reader)
    }

    #[test]
    fn a_resumed_download_is_read_from_its_start() {
        assert_eq!(read_along(|file| file.append(b"two").unwrap()).unwrap(), "one two");
    }

    #[test]
    fn a_download_that_started_again_never_ends_for_its_reader() {
        let read = read_along(|file| {
            file.truncate().unwrap();
            file.append(b"one two").unwrap();
        });
        assert!(read.is_err());
    }
}
