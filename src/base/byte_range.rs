//! A range of a file, read piece by piece. Parsers of other people's files read through it, so that
//! no size which a file states is trusted, and a large file is never held in memory.

use std::os::unix::fs::FileExt;
use std::{fmt, io};

use anyhow::{Result, ensure};

/// The most bytes that are read at once. The largest real symbol tables are a third of this.
pub const MAX_READ_SIZE: u64 = 64 << 20;

/// A source of bytes that can be read at any offset.
pub trait ReadAt {
    /// Fills as much of the start of `buffer` as is convenient, and returns how much.
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> Result<usize>;
}

/// The file contradicts itself. Any other error means that it could not be read.
#[derive(Debug)]
pub struct Corrupt(pub &'static str);

#[derive(Clone, Copy)]
pub struct ByteRange<'a> {
    source: &'a dyn ReadAt,
    start: u64,
    pub len: u64,
}

impl<'a> ByteRange<'a> {
    pub fn new(source: &'a dyn ReadAt, len: u64) -> Self {
        Self { source, start: 0, len }
    }

    /// Where the range starts in its file.
    pub fn start(self) -> u64 {
        self.start
    }

    /// Reads the range from its start, for a decoder. [`Self::read_error`] recovers this reader's errors.
    pub fn reader(self) -> impl io::Read + use<'a> {
        StreamReader(self)
    }

    /// Returns the error of [`Self::reader`] that a decoder has passed on, or `None` for the decoder's own.
    pub fn read_error(error: io::Error) -> Option<anyhow::Error> {
        error.downcast().ok().map(|ReadError(error)| error)
    }

    pub fn slice(self, offset: u64, len: u64) -> Result<Self> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        ensure!(fits, Corrupt("a part of it lies beyond its end"));
        Ok(Self { start: self.start + offset, len, ..self })
    }

    pub fn skip(self, offset: u64) -> Result<Self> {
        self.slice(offset, self.len.saturating_sub(offset))
    }

    pub fn read(self, offset: u64, len: u64) -> Result<Vec<u8>> {
        let part = self.slice(offset, len)?;
        ensure!(len <= MAX_READ_SIZE, Corrupt("one of its tables is larger than 64 MiB"));
        let mut bytes = vec![0; usize::try_from(len)?];
        let mut filled = 0;
        while filled < bytes.len() {
            let read = self.source.read_some(part.start + filled as u64, &mut bytes[filled..])?;
            ensure!(read > 0, Corrupt("it is shorter than its stated size"));
            filled += read;
        }
        Ok(bytes)
    }

    /// Reads the first `len` bytes, or the whole range if it is shorter.
    pub fn head(self, len: u64) -> Result<Vec<u8>> {
        self.read(0, len.min(self.len))
    }

    /// Skips the zero bytes at the start of the range.
    pub fn skip_zeros(mut self) -> Result<Self> {
        loop {
            let head = self.head(4096)?;
            let zeros = head.iter().take_while(|&&byte| byte == 0).count();
            self = self.skip(zeros as u64)?;
            if zeros < head.len() || self.len == 0 {
                return Ok(self);
            }
        }
    }
}

struct StreamReader<'a>(ByteRange<'a>);

#[derive(Debug)]
struct ReadError(anyhow::Error);

impl io::Read for StreamReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut read = || {
            let bytes = self.0.head(MAX_READ_SIZE.min(buffer.len() as u64))?;
            self.0 = self.0.skip(bytes.len() as u64)?;
            Ok(copy_from(&bytes, 0, buffer))
        };
        read().map_err(|error| io::Error::other(ReadError(error)))
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for ReadError {}

/// Decodes a little-endian number of up to eight bytes.
pub fn read_le(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// Implements [`ReadAt::read_some`] for a source that has `bytes` in memory.
pub fn copy_from(bytes: &[u8], offset: u64, buffer: &mut [u8]) -> usize {
    let rest =
        usize::try_from(offset).ok().and_then(|start| bytes.get(start..)).unwrap_or_default();
    let length = rest.len().min(buffer.len());
    buffer[..length].copy_from_slice(&rest[..length]);
    length
}

impl ReadAt for fs_err::File {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        Ok(self.file().read_at(buffer, offset)?)
    }
}

impl ReadAt for Vec<u8> {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        Ok(copy_from(self, offset, buffer))
    }
}

impl fmt::Display for Corrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Corrupt {}
