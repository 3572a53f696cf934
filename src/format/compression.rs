//! Detects a stream's compression by its magic bytes, and decompresses it.

use std::io::{self, BufRead, Read};

pub const GZIP: &[u8] = &[0x1f, 0x8b];
pub const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
const XZ: &[u8] = b"\xfd7zXZ\0";

fn is_bzip2(start: &[u8]) -> bool {
    matches!(start, [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..])
}

pub fn is_compressed(start: &[u8]) -> bool {
    [GZIP, ZSTD, XZ].iter().any(|magic| start.starts_with(magic)) || is_bzip2(start)
}

/// Decompresses `stream`. A stream that is not compressed is passed through.
pub fn decompress<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match stream.fill_buf()? {
        start if start.starts_with(GZIP) => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        start if start.starts_with(ZSTD) => Box::new(zstd::Decoder::with_buffer(stream)?),
        start if start.starts_with(XZ) => {
            Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(stream))
        }
        start if is_bzip2(start) => Box::new(bzip2::bufread::MultiBzDecoder::new(stream)),
        _ => Box::new(stream),
    })
}
