//! Encodes and decodes one gzip member, whose deflate data is also the body of a squashfs block.

use std::cell::RefCell;
use std::io::Read;

use anyhow::{Result, ensure};
use libdeflater::{CompressionLvl, Compressor, Decompressor};
use serde::{Deserialize, Serialize};

use super::BLOCK_SIZE;

/// How many members of one blob are queued. The one thread that hashes them cannot feed more cores.
pub const MAX_IN_FLIGHT: usize = 32;

/// The fixed part of the gzip header: deflate, an extra field, no time, no level and an unknown
/// system. It ends with the extra field's length, and the id (`IB`) and length of its one subfield.
const HEADER_START: [u8; 16] = [0x1f, 0x8b, 8, 4, 0, 0, 0, 0, 0, 255, 12, 0, b'I', b'B', 8, 0];
const HEADER_SIZE: usize = HEADER_START.len() + 8;
/// The trailer holds the CRC-32 and the length of the content.
const TRAILER_SIZE: usize = 8;

thread_local! {
    // The level is 6, libdeflate's default. Changing it would change every image's bytes.
    static COMPRESSOR: RefCell<Compressor> = RefCell::new(Compressor::new(CompressionLvl::default()));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Where the deflate data starts in the blob.
    pub start: u64,
    pub deflated: usize,
    pub inflated: usize,
    pub adler32: u32,
    /// Only the index has this checksum. It vouches for data that is copied without being inflated.
    pub deflated_crc32: u32,
}

/// Returns the bytes of a gzip member, and its description with `start` relative to those bytes.
pub fn encode(content: &[u8]) -> (Vec<u8>, Member) {
    let deflated = COMPRESSOR.with_borrow_mut(|compressor| {
        let mut deflated = vec![0; compressor.deflate_compress_bound(content.len())];
        let length = compressor.deflate_compress(content, &mut deflated);
        deflated.truncate(length.expect("the buffer is as large as the bound"));
        deflated
    });
    wrap(content, &deflated)
}

/// Like [`encode`], for content that is compressed already.
pub fn wrap(content: &[u8], deflated: &[u8]) -> (Vec<u8>, Member) {
    let word = |length: usize| u32::try_from(length).expect("a member is small").to_le_bytes();
    let adler32 = libdeflater::adler32(content);
    let bytes = [
        &HEADER_START[..],
        &word(deflated.len()),
        &adler32.to_le_bytes(),
        deflated,
        &libdeflater::crc32(content).to_le_bytes(),
        &word(content.len()),
    ];
    let start = HEADER_SIZE as u64;
    let deflated_crc32 = libdeflater::crc32(deflated);
    let (deflated, inflated) = (deflated.len(), content.len());
    (bytes.concat(), Member { start, deflated, inflated, adler32, deflated_crc32 })
}

/// Reads the next member of a blob, and returns what [`encode`] returned for it.
pub fn read(blob: &mut impl Read) -> Result<(Vec<u8>, Member)> {
    let mut bytes = vec![0; HEADER_SIZE];
    blob.read_exact(&mut bytes)?;
    let deflated = u32_at(&bytes, HEADER_START.len()) as usize;
    ensure!(bytes.starts_with(&HEADER_START) && deflated <= 2 * BLOCK_SIZE, "it is not our member");
    bytes.resize(HEADER_SIZE + deflated + TRAILER_SIZE, 0);
    blob.read_exact(&mut bytes[HEADER_SIZE..])?;
    let adler32 = u32_at(&bytes, HEADER_SIZE - 4);
    let inflated = u32_at(&bytes, bytes.len() - 4) as usize;
    ensure!((1..=BLOCK_SIZE).contains(&inflated), "it is no block");
    let deflated_crc32 = libdeflater::crc32(&bytes[HEADER_SIZE..][..deflated]);
    Ok((bytes, Member { start: HEADER_SIZE as u64, deflated, inflated, adler32, deflated_crc32 }))
}

/// Returns a member's content, if that matches both checksums and the length. `content` is a buffer
/// to overwrite, which is cheaper than zeroing a new one.
pub fn decode(bytes: &[u8], member: Member, mut content: Vec<u8>) -> Option<Vec<u8>> {
    content.resize(member.inflated, 0);
    let length = Decompressor::new()
        .deflate_decompress(&bytes[HEADER_SIZE..][..member.deflated], &mut content)
        .ok()?;
    let is_intact = length == member.inflated
        && libdeflater::adler32(&content) == member.adler32
        && libdeflater::crc32(&content) == u32_at(bytes, bytes.len() - TRAILER_SIZE);
    is_intact.then_some(content)
}

fn u32_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(*bytes[offset..].first_chunk().expect("the word lies inside the member"))
}

/// Compresses `content` as a zlib stream.
pub fn deflate_zlib(content: &[u8]) -> Vec<u8> {
    COMPRESSOR.with_borrow_mut(|compressor| {
        let mut stream = vec![0; compressor.zlib_compress_bound(content.len())];
        let length = compressor.zlib_compress(content, &mut stream);
        stream.truncate(length.expect("the buffer is as large as the bound"));
        stream
    })
}
