//! One gzip member, whose deflate data is also the body of a squashfs block.

use std::cell::RefCell;

use libdeflater::{CompressionLvl, Compressor};
use serde::{Deserialize, Serialize};

/// Deflate, an extra field, no time, no hint of the level, an unknown system. Then the extra field's
/// length, and its one subfield `IB` with the length of that.
const HEADER_START: [u8; 16] = [0x1f, 0x8b, 8, 4, 0, 0, 0, 0, 0, 255, 12, 0, b'I', b'B', 8, 0];
const HEADER_SIZE: usize = HEADER_START.len() + 8;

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

/// `content` as a zlib stream.
pub fn deflate_zlib(content: &[u8]) -> Vec<u8> {
    COMPRESSOR.with_borrow_mut(|compressor| {
        let mut stream = vec![0; compressor.zlib_compress_bound(content.len())];
        let length = compressor.zlib_compress(content, &mut stream);
        stream.truncate(length.expect("the buffer is as large as the bound"));
        stream
    })
}
