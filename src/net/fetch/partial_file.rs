//! A file that is being downloaded. It is hashed as it grows, and another thread may read along.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::base::digest::{Digest, Hashing};

/// What the reader hears. If the sender hangs up before [`News::Stored`], what was read is void.
pub enum News {
    Begun(File),
    GrownTo(u64),
    /// It matches its digest, and is in the store.
    Stored,
}

pub struct PartialFile<'f> {
    file: &'f File,
    hashing: Hashing<io::Sink>,
    reader: Option<Sender<News>>,
}

impl<'f> PartialFile<'f> {
    /// Goes on from what `file` holds.
    pub fn of(mut file: &'f File, reader: Option<Sender<News>>) -> io::Result<Self> {
        let mut intake = Self { file, hashing: Hashing::new(io::sink()), reader };
        file.rewind()?;
        io::copy(&mut BufReader::with_capacity(1 << 17, file), &mut intake.hashing)?;
        intake.tell(News::Begun(file.try_clone()?));
        intake.tell(News::GrownTo(intake.size()));
        Ok(intake)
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
        self.tell(News::GrownTo(self.size()));
        Ok(())
    }

    pub fn start_again(&mut self) -> io::Result<()> {
        if self.size() > 0 {
            (self.hashing, self.reader) = (Hashing::new(io::sink()), None);
        }
        self.file.set_len(0)
    }

    /// The reader, unless it may have read bytes that were thrown away.
    pub fn into_reader(self) -> Option<Sender<News>> {
        self.reader
    }

    fn tell(&self, news: News) {
        if let Some(reader) = &self.reader {
            // It may have stopped reading.
            reader.send(news).ok();
        }
    }
}

/// A download's bytes as they come. They end only once they are known to be right.
pub struct Arriving {
    news: Receiver<News>,
    file: Option<File>,
    offset: u64,
    length: u64,
    is_stored: bool,
}

impl Arriving {
    pub fn new() -> (Sender<News>, Self) {
        let (sender, news) = channel();
        (sender, Self { news, file: None, offset: 0, length: 0, is_stored: false })
    }
}

impl Read for Arriving {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.offset >= self.length && !self.is_stored {
            match self.news.recv().map_err(io::Error::other)? {
                News::Begun(file) => self.file = Some(file),
                News::GrownTo(length) => self.length = length,
                News::Stored => self.is_stored = true,
            }
        }
        let room = usize::try_from(self.length.saturating_sub(self.offset)).unwrap_or(usize::MAX);
        let wanted = room.min(buffer.len());
        let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
        file.read_exact_at(&mut buffer[..wanted], self.offset)?;
        self.offset += wanted as u64;
        Ok(wanted)
    }
}

impl Seek for Arriving {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(offset) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.offset = offset;
        Ok(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the reader gets of a download that `goes` this way, after the part "one ".
    fn read_along(goes: impl FnOnce(&mut PartialFile<'_>)) -> io::Result<String> {
        let (sender, arriving) = Arriving::new();
        let mut file = tempfile::tempfile()?;
        file.write_all(b"one ")?;
        let mut intake = PartialFile::of(&file, Some(sender))?;
        goes(&mut intake);
        assert_eq!(intake.digest_and_size(), (Digest::of("one two"), 7));
        intake.into_reader().map(|reader| reader.send(News::Stored));
        io::read_to_string(arriving)
    }

    #[test]
    fn a_resumed_download_is_read_from_its_start() {
        assert_eq!(read_along(|it| it.append(b"two").unwrap()).unwrap(), "one two");
    }

    #[test]
    fn a_download_that_started_again_never_ends_for_its_reader() {
        let read = read_along(|it| it.start_again().and_then(|()| it.append(b"one two")).unwrap());
        assert!(read.is_err());
    }
}
