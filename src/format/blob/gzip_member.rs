//! One gzip member, whose deflate data is also the body of a squashfs block.

use std::cell::RefCell;
use std::io::Read;

use anyhow::{Result, ensure};
use libdeflater::{CompressionLvl, Compressor, Decompressor};
use serde::{Deserialize, Serialize};

use super::BLOCK_SIZE;

/// Members in flight for one layer. The one thread that hashes them cannot feed more cores than this.
pub const QUEUED: usize = 32;

/// Deflate, an extra field, no time, no hint of the level, an unknown system. Then the extra field's
/// length, and its one subfield `IB` with the length of that.
const HEADER_START: [u8; 16] = [0x1f, 0x8b, 8, 4, 0, 0, 0, 0, 0, 255, 12, 0, b'I', b'B', 8, 0];
const HEADER_SIZE: usize = HEADER_START.len() + 8;
/// The CRC-32 and the length of the content.
const TRAILER_SIZE: usize = 8;

thread_local! {
    // Level 6, libdeflate's default. The level is part of every image's bytes.
    static COMPRESSOR: RefCell<Compressor> = RefCell::new(Compressor::new(CompressionLvl::default()));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Where the deflate data starts in the blob.
    pub start: u64,
    pub deflated: usize,
    pub inflated: usize,
    pub adler32: u32,
}

/// A whole gzip member, and its description as if it stood first in its blob.
pub fn encode(content: &[u8]) -> (Vec<u8>, Member) {
    let deflated = COMPRESSOR.with_borrow_mut(|compressor| {
        let mut deflated = vec![0; compressor.deflate_compress_bound(content.len())];
        let length = compressor.deflate_compress(content, &mut deflated);
        deflated.truncate(length.expect("the buffer is as large as the bound"));
        deflated
    });
    let word = |length: usize| u32::try_from(length).expect("a member is small").to_le_bytes();
    let adler32 = libdeflater::adler32(content);
    let bytes = [
        &HEADER_START[..],
        &word(deflated.len()),
        &adler32.to_le_bytes(),
        &deflated,
        &libdeflater::crc32(content).to_le_bytes(),
        &word(content.len()),
    ];
    let start = HEADER_SIZE as u64;
    (bytes.concat(), Member { start, deflated: deflated.len(), inflated: content.len(), adler32 })
}

/// The next member of a blob, as [`encode`] would give it.
pub fn read(blob: &mut impl Read) -> Result<(Vec<u8>, Member)> {
    let mut bytes = vec![0; HEADER_SIZE];
    blob.read_exact(&mut bytes)?;
    let deflated = word_at(&bytes, HEADER_START.len()) as usize;
    ensure!(bytes.starts_with(&HEADER_START) && deflated <= 2 * BLOCK_SIZE, "it is not our member");
    bytes.resize(HEADER_SIZE + deflated + TRAILER_SIZE, 0);
    blob.read_exact(&mut bytes[HEADER_SIZE..])?;
    let adler32 = word_at(&bytes, HEADER_SIZE - 4);
    let inflated = word_at(&bytes, bytes.len() - 4) as usize;
    ensure!((1..=BLOCK_SIZE).contains(&inflated), "it is no block");
    Ok((bytes, Member { start: HEADER_SIZE as u64, deflated, inflated, adler32 }))
}

/// A member's content, if it agrees with both checksums and the length. It overwrites `content`, which
/// is cheaper than zeroing a new buffer.
pub fn decode(bytes: &[u8], member: Member, mut content: Vec<u8>) -> Option<Vec<u8>> {
    content.resize(member.inflated, 0);
    let length = Decompressor::new()
        .deflate_decompress(&bytes[HEADER_SIZE..][..member.deflated], &mut content)
        .ok()?;
    let found = (length, libdeflater::adler32(&content), libdeflater::crc32(&content));
    (found == (member.inflated, member.adler32, word_at(bytes, bytes.len() - TRAILER_SIZE)))
        .then_some(content)
}

fn word_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(*bytes[offset..].first_chunk().expect("the word lies inside the member"))
}

/// `content` as a zlib stream.
pub fn deflate_zlib(content: &[u8]) -> Vec<u8> {
    COMPRESSOR.with_borrow_mut(|compressor| {
        let mut stream = vec![0; compressor.zlib_compress_bound(content.len())];
        let length = compressor.zlib_compress(content, &mut stream);
        stream.truncate(length.expect("the buffer is as large as the bound"));
        stream
    })
}
