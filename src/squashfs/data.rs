//! Copies the members that live files need, as data blocks and fragments.

use std::io::Write;
use std::ops::Range;

use anyhow::Result;

use crate::layer::{Index, Layer, Reader, Stack, deflate_zlib};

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
}

#[derive(Clone, Default)]
struct Usage {
    as_block: bool,
    as_fragment: bool,
    /// Tails of files that a later entry deleted or replaced. They must not be recoverable.
    dead: Vec<Range<usize>>,
}

pub fn copy(stack: &Stack, start: u64, out: &mut impl Write) -> Result<Data> {
    let mut live: Vec<_> =
        stack.layers.iter().map(|layer| vec![false; layer.index.entries.len()]).collect();
    for (_, node) in stack.tree.walk().filter(|(_, node)| !node.is_directory()) {
        live[node.origin.layer][node.origin.entry] = true;
    }
    let mut data = Data { blocks: Vec::new(), fragments: Vec::new(), end: start };
    for (layer, live) in stack.layers.iter().zip(&live) {
        data.copy_layer(layer, &usage(&layer.index, live), out)?;
    }
    Ok(data)
}

fn usage(index: &Index, live: &[bool]) -> Vec<Usage> {
    let mut usage = vec![Usage::default(); index.members.len()];
    for (entry, &live) in live.iter().enumerate() {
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

impl Data {
    fn copy_layer(&mut self, layer: &Layer, usage: &[Usage], out: &mut impl Write) -> Result<()> {
        let mut reader = Reader::open(layer)?;
        let mut blocks = vec![Block::default(); usage.len()];
        for (number, usage) in usage.iter().enumerate() {
            if !usage.as_block && !usage.as_fragment {
                continue;
            }
            let member = layer.index.members[number];
            let word = if !usage.dead.is_empty() {
                write_without(reader.inflated(number)?, &usage.dead, out)?
            } else if member.deflated + ZLIB_OVERHEAD < member.inflated {
                write(
                    &[&ZLIB_HEADER, reader.deflated(number)?, &member.adler32.to_be_bytes()],
                    out,
                )?
            } else {
                write(&[reader.inflated(number)?], out)? | STORED_RAW
            };
            let fragment = u32::try_from(self.fragments.len())?;
            blocks[number] = Block { start: self.end, word, fragment };
            self.end += u64::from(word & !STORED_RAW);
            if usage.as_fragment {
                self.fragments.push(blocks[number]);
            }
        }
        self.blocks.push(blocks);
        Ok(())
    }
}

/// Zeroes the dead ranges instead of cutting them out, so that the live tails keep their offsets.
fn write_without(content: &[u8], dead: &[Range<usize>], out: &mut impl Write) -> Result<u32> {
    let mut content = content.to_vec();
    for range in dead {
        content[range.clone()].fill(0);
    }
    let zlib = deflate_zlib(&content);
    if zlib.len() < content.len() {
        write(&[&zlib], out)
    } else {
        Ok(write(&[&content], out)? | STORED_RAW)
    }
}

fn write(pieces: &[&[u8]], out: &mut impl Write) -> Result<u32> {
    pieces.iter().try_for_each(|piece| out.write_all(piece))?;
    Ok(pieces.iter().map(|piece| piece.len()).sum::<usize>().try_into()?)
}
