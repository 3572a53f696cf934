//! Places the members that live files need, as data blocks and fragments, and then copies them.

use std::io::Write;
use std::ops::Range;

use anyhow::Result;

use crate::format::blob::{BlobStack, Index, Reader, deflate_zlib};

/// Deflate with a 32 KiB window, at the default level.
const ZLIB_HEADER: [u8; 2] = [0x78, 0x9c];
const ZLIB_OVERHEAD: usize = ZLIB_HEADER.len() + size_of::<u32>();
const STORED_RAW: u32 = 1 << 24;

/// The place of a gzip member in the squashfs.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub start: u64,
    /// The stored size, with [`STORED_RAW`] set if the block is not compressed.
    pub size_field: u32,
    /// The block's number in the fragment table, if it is a fragment.
    pub fragment: u32,
}

pub struct Data {
    /// The blocks, by blob and member. A member that was left out has a zeroed block.
    pub blocks: Vec<Vec<Block>>,
    pub fragments: Vec<Block>,
    pub end: u64,
    /// How many paths lead to each entry, by blob and entry. A folder counts as 0.
    pub link_counts: Vec<Vec<u32>>,
    /// The count includes the root.
    pub folder_count: usize,
    usage: Vec<Vec<Usage>>,
}

/// How the files of the final tree use one member.
#[derive(Clone, Default)]
struct Usage {
    as_block: bool,
    as_fragment: bool,
    /// Tails of files that a later entry deleted or replaced. They must not be recoverable.
    dead: Vec<Range<usize>>,
}

fn member_usage(index: &Index, link_counts: &[u32]) -> Vec<Usage> {
    let mut usage = vec![Usage::default(); index.members.len()];
    for (entry, &links) in link_counts.iter().enumerate() {
        let is_live = links > 0;
        let extent = index.extent(entry);
        for member in extent.blocks {
            usage[member].as_block = is_live;
        }
        match extent.tail {
            Some(tail) if is_live => usage[tail.member].as_fragment = true,
            Some(tail) => usage[tail.member].dead.push(tail.bytes),
            None => {}
        }
    }
    usage
}

/// Returns the members that go into the squashfs, with their numbers.
fn used_members(usage: &[Usage]) -> impl Iterator<Item = (usize, &Usage)> {
    usage.iter().enumerate().filter(|(_, usage)| usage.as_block || usage.as_fragment)
}

impl Data {
    /// Decides where each member goes. It reads only the fragments that have dead bytes.
    pub fn place(stack: &BlobStack, start: u64) -> Result<Self> {
        let mut link_counts: Vec<_> =
            stack.blobs.iter().map(|blob| vec![0; blob.index.entries.len()]).collect();
        let mut folder_count = 1;
        for node in stack.tree.nodes() {
            if node.is_directory() {
                folder_count += 1;
            } else {
                link_counts[node.origin.blob][node.origin.entry] += 1;
            }
        }
        let mut data = Self {
            blocks: Vec::new(),
            fragments: Vec::new(),
            end: start,
            link_counts,
            folder_count,
            usage: Vec::new(),
        };
        for (blob, link_counts) in stack.blobs.iter().zip(&data.link_counts) {
            let mut reader = Reader::open(blob)?;
            let usage = member_usage(&blob.index, link_counts);
            let mut blocks = vec![Block::default(); usage.len()];
            for (number, usage) in used_members(&usage) {
                let member = blob.index.members[number];
                let zlib_size = if usage.dead.is_empty() {
                    member.deflated + ZLIB_OVERHEAD
                } else {
                    deflate_zlib(&zero_ranges(reader.inflated(number)?, &usage.dead)).len()
                };
                let size = u32::try_from(zlib_size.min(member.inflated))?;
                let size_field = if zlib_size < member.inflated { size } else { size | STORED_RAW };
                let fragment = u32::try_from(data.fragments.len())?;
                blocks[number] = Block { start: data.end, size_field, fragment };
                data.end += u64::from(size);
                if usage.as_fragment {
                    data.fragments.push(blocks[number]);
                }
            }
            data.blocks.push(blocks);
            data.usage.push(usage);
        }
        Ok(data)
    }

    pub fn copy(&self, stack: &BlobStack, out: &mut impl Write) -> Result<()> {
        for ((blob, usage), blocks) in stack.blobs.iter().zip(&self.usage).zip(&self.blocks) {
            let mut reader = Reader::open(blob)?;
            for (number, Usage { dead, .. }) in used_members(usage) {
                if blocks[number].size_field & STORED_RAW != 0 {
                    out.write_all(&zero_ranges(reader.inflated(number)?, dead))?;
                } else if dead.is_empty() {
                    let checksum = blob.index.members[number].adler32.to_be_bytes();
                    let deflated = reader.deflated(number)?;
                    out.write_all(&ZLIB_HEADER)?;
                    out.write_all(deflated)?;
                    out.write_all(&checksum)?;
                } else {
                    out.write_all(&deflate_zlib(&zero_ranges(reader.inflated(number)?, dead)))?;
                }
            }
        }
        Ok(())
    }
}

/// Zeroes the dead ranges instead of cutting them out, so that the live tails keep their offsets.
fn zero_ranges(content: &[u8], dead: &[Range<usize>]) -> Vec<u8> {
    let mut content = content.to_vec();
    for range in dead {
        content[range.clone()].fill(0);
    }
    content
}
