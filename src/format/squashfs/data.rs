//! Places the members that live files need, as data blocks and fragments, and then copies them.

use std::io::Write;
use std::ops::Range;

use anyhow::Result;

use crate::format::blob::{Index, Reader, Stack, deflate_zlib};

/// Deflate with a 32 KiB window, at the default level.
const ZLIB_HEADER: [u8; 2] = [0x78, 0x9c];
const ZLIB_OVERHEAD: usize = ZLIB_HEADER.len() + size_of::<u32>();
const STORED_RAW: u32 = 1 << 24;

/// Where a member went.
#[derive(Clone, Copy, Default)]
pub struct Block {
    pub start: u64,
    /// Its stored size, and whether it is raw.
    pub word: u32,
    /// Its number among the fragments, if it is one.
    pub fragment: u32,
}

pub struct Data {
    /// By layer and member. Those that were left out are zero.
    pub blocks: Vec<Vec<Block>>,
    pub fragments: Vec<Block>,
    pub end: u64,
    /// By layer and entry: how many paths lead to it. 0 for a folder.
    pub names: Vec<Vec<u32>>,
    /// How many there are, with the root.
    pub folders: usize,
    usage: Vec<Vec<Usage>>,
}

#[derive(Clone, Default)]
struct Usage {
    as_block: bool,
    as_fragment: bool,
    /// Tails of files that a later entry deleted or replaced. They must not be recoverable.
    dead: Vec<Range<usize>>,
}

fn usage(index: &Index, names: &[u32]) -> Vec<Usage> {
    let mut usage = vec![Usage::default(); index.members.len()];
    for (entry, live) in names.iter().map(|&names| names > 0).enumerate() {
        let extent = index.extent(entry);
        for member in extent.blocks {
            usage[member].as_block = live;
        }
        match extent.tail {
            Some(tail) if live => usage[tail.member].as_fragment = true,
            Some(tail) => usage[tail.member].dead.push(tail.bytes),
            None => {}
        }
    }
    usage
}

/// The members that are kept, with their numbers.
fn kept(usage: &[Usage]) -> impl Iterator<Item = (usize, &Usage)> {
    usage.iter().enumerate().filter(|(_, usage)| usage.as_block || usage.as_fragment)
}

impl Data {
    /// Reads nothing but the fragments that have dead bytes.
    pub fn place(stack: &Stack, start: u64) -> Result<Self> {
        let mut names: Vec<_> =
            stack.layers.iter().map(|layer| vec![0; layer.index.entries.len()]).collect();
        let mut folders = 1;
        for node in stack.tree.nodes() {
            if node.is_directory() {
                folders += 1;
            } else {
                names[node.origin.layer][node.origin.entry] += 1;
            }
        }
        let mut data = Self {
            blocks: Vec::new(),
            fragments: Vec::new(),
            end: start,
            names,
            folders,
            usage: Vec::new(),
        };
        for (layer, names) in stack.layers.iter().zip(&data.names) {
            let mut reader = Reader::open(layer)?;
            let usage = usage(&layer.index, names);
            let mut blocks = vec![Block::default(); usage.len()];
            for (number, usage) in kept(&usage) {
                let member = layer.index.members[number];
                let zlib = if usage.dead.is_empty() {
                    member.deflated + ZLIB_OVERHEAD
                } else {
                    deflate_zlib(&without(reader.inflated(number)?, &usage.dead)).len()
                };
                let size = u32::try_from(zlib.min(member.inflated))?;
                let word = if zlib < member.inflated { size } else { size | STORED_RAW };
                let fragment = u32::try_from(data.fragments.len())?;
                blocks[number] = Block { start: data.end, word, fragment };
                data.end += u64::from(size);
                data.fragments.extend(usage.as_fragment.then_some(blocks[number]));
            }
            data.blocks.push(blocks);
            data.usage.push(usage);
        }
        Ok(data)
    }

    pub fn copy(&self, stack: &Stack, out: &mut impl Write) -> Result<()> {
        for ((layer, usage), blocks) in stack.layers.iter().zip(&self.usage).zip(&self.blocks) {
            let mut reader = Reader::open(layer)?;
            for (number, Usage { dead, .. }) in kept(usage) {
                if blocks[number].word & STORED_RAW != 0 {
                    out.write_all(&without(reader.inflated(number)?, dead))?;
                } else if dead.is_empty() {
                    let checksum = layer.index.members[number].adler32.to_be_bytes();
                    let pieces = [&ZLIB_HEADER, reader.deflated(number)?, &checksum];
                    pieces.iter().try_for_each(|piece| out.write_all(piece))?;
                } else {
                    out.write_all(&deflate_zlib(&without(reader.inflated(number)?, dead)))?;
                }
            }
        }
        Ok(())
    }
}

/// Zeroes the dead ranges instead of cutting them out, so that the live tails keep their offsets.
fn without(content: &[u8], dead: &[Range<usize>]) -> Vec<u8> {
    let mut content = content.to_vec();
    for range in dead {
        content[range.clone()].fill(0);
    }
    content
}
