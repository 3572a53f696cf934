//! Repacks a layer that another tool wrote, so that it too can become a SIF by copying.

use std::io::{BufRead, BufReader, Write};

use anyhow::Result;

use super::tar_reader::read_entries;
use super::{Index, Writer};
use crate::base::digest::Digest;
use crate::format::compression::decompress;

/// Writes the entries of `layer`, a blob of `size` bytes, to `to`: in their order, and without
/// extended attributes. Returns the new index, and the digest of the original tar.
pub fn repack(layer: impl BufRead, size: u64, to: impl Write) -> Result<(Index, Digest)> {
    let tar = BufReader::with_capacity(1 << 17, decompress(layer)?);
    let mut writer = Writer::new(to);
    let (entries, diff_id) =
        read_entries(tar, size, |entry, _, content| writer.write(entry, content))?;
    Ok((Index { entries, ..writer.finish()? }, diff_id))
}
