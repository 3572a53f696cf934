//! Repacks a blob that another tool wrote, so that it too can become a SIF by copying.

use std::io::{BufRead, BufReader, Write};

use anyhow::Result;

use super::tar_reader::read_entries;
use super::{Index, Writer};
use crate::base::digest::Digest;
use crate::format::compression::decompress;

/// Writes the entries of `blob`, which is `size` bytes long, to `out`, in their order and without
/// extended attributes. Returns the new index, and the digest of the original tar.
pub fn repack(blob: impl BufRead, size: u64, out: impl Write) -> Result<(Index, Digest)> {
    let tar = BufReader::with_capacity(1 << 17, decompress(blob)?);
    let mut writer = Writer::new(out);
    let (entries, diff_id) =
        read_entries(tar, size, |entry, _, content| writer.write(entry, content))?;
    Ok((Index { entries, ..writer.finish()? }, diff_id))
}
