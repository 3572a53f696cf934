//! SHA-256 digests, which name every input and every result.

use std::fmt;
use std::io::{self, BufRead, Read, Write};
use std::str::FromStr;

// On a CPU without SHA instructions, aws-lc's assembly is nearly twice as fast as the `sha2` crate.
use aws_lc_rs::digest::{self, Context, SHA256};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A SHA-256 digest, written `sha256:HEX`. The prefix is optional on input.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn from_content(bytes: impl AsRef<[u8]>) -> Self {
        Self::from_hasher(digest::digest(&SHA256, bytes.as_ref()))
    }

    fn from_hasher(digest: digest::Digest) -> Self {
        Self(digest.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    /// The digest of a value's JSON form.
    pub fn from_value(value: &impl Serialize) -> Self {
        Self::from_content(serde_json::to_vec(value).expect("hashed values have string keys"))
    }

    /// The digest and the length of everything that `reader` yields.
    pub fn from_reader(reader: impl Read) -> io::Result<(Self, u64)> {
        let mut hashing = Hashing::new(io::sink());
        io::copy(&mut io::BufReader::with_capacity(1 << 17, reader), &mut hashing)?;
        Ok(hashing.digest_and_size())
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// The first digits, which are enough to tell digests apart by eye.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl From<[u8; 32]> for Digest {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.strip_prefix("sha256:").unwrap_or(text), &mut bytes)
            .map_err(|_| anyhow::anyhow!("`{text}` is not a SHA-256 digest of 64 hex digits"))?;
        Ok(Self(bytes))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(Self)
        }
    }
}

/// A reader or writer that hashes and counts what passes through it.
#[derive(Clone)]
pub struct Hashing<T> {
    inner: T,
    hasher: Context,
    size: u64,
}

impl<T> Hashing<T> {
    pub fn new(inner: T) -> Self {
        Self { inner, hasher: Context::new(&SHA256), size: 0 }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn digest_and_size(self) -> (Digest, u64) {
        (Digest::from_hasher(self.hasher.finish()), self.size)
    }

    fn record(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.record(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        self.record(&buffer[..read]);
        Ok(read)
    }
}

impl<R: BufRead> BufRead for Hashing<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.inner.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        // The consumed bytes are already buffered, so `fill_buf` reads nothing here.
        if amount > 0
            && let Ok(bytes) = self.inner.fill_buf()
        {
            self.hasher.update(&bytes[..amount]);
        }
        self.size += amount as u64;
        self.inner.consume(amount);
    }
}
