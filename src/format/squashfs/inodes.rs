//! Encodes the inode and directory tables. Children are written before the folder that lists them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bstr::BString;

use super::data::Data;
use super::metadata::{self, Reference, Table};
use super::pack;
use crate::format::blob::BlobStack;
use crate::format::tree::{Kind, Node, Origin};

const DIRECTORY: u16 = 1;
const FILE: u16 = 2;
const SYMLINK: u16 = 3;
const BLOCK_DEVICE: u16 = 4;
const CHAR_DEVICE: u16 = 5;
const FIFO: u16 = 6;
/// A basic inode type plus this is its extended type.
const EXTENDED: u16 = 7;
/// This stands for no fragment, or for no extended attributes.
const NONE: u32 = u32::MAX;
const MAX_RUN: usize = 256;

pub struct Tables {
    pub inodes: Vec<u8>,
    pub directories: Vec<u8>,
    pub ids: Vec<u32>,
    pub inode_count: u32,
    pub root: u64,
}

/// An inode that has been written.
#[derive(Clone, Copy)]
struct Inode {
    at: Reference,
    number: u32,
    basic_type: u16,
}

struct Encoder<'a> {
    stack: &'a BlobStack,
    data: &'a Data,
    inodes: Table,
    directories: Table,
    ids: Vec<u32>,
    /// The inodes that have more than one name.
    linked: BTreeMap<Origin, Inode>,
    inode_count: u32,
}

pub fn encode(stack: &BlobStack, data: &Data) -> Result<Tables> {
    let files = data.link_counts.iter().flatten().filter(|&&links| links > 0).count();
    // As mksquashfs does, the root names the first unused number as its parent.
    let root_parent = u32::try_from(files + data.folder_count + 1)?;
    let mut encoder = Encoder {
        stack,
        data,
        inodes: Table::default(),
        directories: Table::default(),
        ids: Vec::new(),
        linked: BTreeMap::new(),
        inode_count: 0,
    };
    let root = encoder.directory(&stack.tree.root, root_parent)?.at;
    Ok(Tables {
        inodes: encoder.inodes.finish(),
        directories: encoder.directories.finish(),
        ids: encoder.ids,
        inode_count: encoder.inode_count,
        root: u64::from(root.block) << 16 | u64::from(root.offset),
    })
}

impl Encoder<'_> {
    fn next_number(&mut self) -> u32 {
        self.inode_count += 1;
        self.inode_count
    }

    /// Returns the index of a user or group id in the id table, and adds the id if it is new.
    fn id_index(&mut self, id: u32) -> Result<u16> {
        let index = self.ids.iter().position(|&known| known == id).unwrap_or_else(|| {
            self.ids.push(id);
            self.ids.len() - 1
        });
        u16::try_from(index).context("squashfs cannot hold more than 65,535 owners and groups")
    }

    fn write(&mut self, node: &Node, number: u32, inode_type: u16, body: &[u8]) -> Result<Inode> {
        let at = self.inodes.next();
        let meta = node.meta;
        let uid = self.id_index(meta.uid)?;
        let gid = self.id_index(meta.gid)?;
        self.inodes.push(&pack![inode_type, meta.mode, uid, gid, meta.mtime, number]);
        self.inodes.push(body);
        let basic_type = if inode_type > EXTENDED { inode_type - EXTENDED } else { inode_type };
        Ok(Inode { at, number, basic_type })
    }

    fn directory(&mut self, node: &Node, parent: u32) -> Result<Inode> {
        let number = self.next_number();
        let mut children = Vec::with_capacity(node.children.len());
        let mut links = 2u32;
        for (name, child) in node.children.iter() {
            let inode = if child.is_directory() {
                links += 1;
                self.directory(child, number)?
            } else {
                self.leaf(child)?
            };
            children.push((name, inode));
        }

        let Reference { block, offset } = self.directories.next();
        let (length, index) = self.listing(&children)?;
        // The size counts `.` and `..`, which are not stored.
        let size = length + 3;
        match u16::try_from(size) {
            Ok(size) if index.is_empty() => {
                self.write(node, number, DIRECTORY, &pack![block, links, size, offset, parent])
            }
            _ => {
                let count = u16::try_from(index.len())?;
                let body = [pack![links, size, block, parent, count, offset, NONE], index.concat()];
                self.write(node, number, DIRECTORY + EXTENDED, &body.concat())
            }
        }
    }

    /// Writes a folder's listing. Returns its length, and the index records that let a lookup in a
    /// large folder skip whole blocks.
    fn listing(&mut self, mut children: &[(&BString, Inode)]) -> Result<(u32, Vec<Vec<u8>>)> {
        let mut length = 0;
        let mut indexed_at = 0;
        let mut index = Vec::new();
        while let Some(&(first_name, first)) = children.first() {
            if length - indexed_at >= metadata::BLOCK_SIZE {
                let at = u32::try_from(length)?;
                let name_size = u32::try_from(first_name.len() - 1)?;
                let block = self.directories.next().block;
                index.push([pack![at, block, name_size], first_name.to_vec()].concat());
                indexed_at = length;
            }
            // A run shares one inode block, and numbers its inodes from one base.
            let mut count = 0;
            let mut run = Vec::new();
            for (name, inode) in children.iter().take(MAX_RUN) {
                let delta = i16::try_from(i64::from(inode.number) - i64::from(first.number));
                let Ok(delta) = delta else { break };
                if inode.at.block != first.at.block {
                    break;
                }
                let name_size = u16::try_from(name.len() - 1)?;
                run.extend(pack![inode.at.offset, delta, inode.basic_type, name_size]);
                run.extend(name.iter());
                count += 1;
            }
            let header = pack![u32::try_from(count - 1)?, first.at.block, first.number];
            length += header.len() + run.len();
            self.directories.push(&[header, run].concat());
            children = &children[count..];
        }
        Ok((length.try_into()?, index))
    }

    fn leaf(&mut self, node: &Node) -> Result<Inode> {
        let links = self.data.link_counts[node.origin.blob][node.origin.entry];
        if let Some(&inode) = self.linked.get(&node.origin) {
            return Ok(inode);
        }
        let device = |major: u32, minor: u32| {
            pack![links, (minor & 0xff) | (major & 0xfff) << 8 | (minor & !0xff) << 12]
        };
        let (inode_type, body) = match &node.kind {
            Kind::File { size, .. } => self.file(node.origin, *size, links)?,
            Kind::Symlink(target) => {
                (SYMLINK, [pack![links, u32::try_from(target.len())?], target.to_vec()].concat())
            }
            Kind::BlockDevice { major, minor } => (BLOCK_DEVICE, device(*major, *minor)),
            Kind::CharDevice { major, minor } => (CHAR_DEVICE, device(*major, *minor)),
            Kind::Fifo => (FIFO, pack![links]),
            other => unreachable!("a tree has no {other:?} leaf"),
        };
        let number = self.next_number();
        let inode = self.write(node, number, inode_type, &body)?;
        if links > 1 {
            self.linked.insert(node.origin, inode);
        }
        Ok(inode)
    }

    fn file(&self, origin: Origin, size: u64, links: u32) -> Result<(u16, Vec<u8>)> {
        let extent = self.stack.blobs[origin.blob].index.extent(origin.entry);
        let members = &self.data.blocks[origin.blob];
        let blocks = &members[extent.blocks];
        let start = blocks.first().map_or(0, |block| block.start);
        let (fragment, offset) = match extent.tail {
            Some(tail) => (members[tail.member].fragment, u32::try_from(tail.bytes.start)?),
            None => (NONE, 0),
        };
        let (inode_type, mut body) = match (u32::try_from(start), u32::try_from(size), links) {
            (Ok(start), Ok(size), 1) => (FILE, pack![start, fragment, offset, size]),
            _ => (FILE + EXTENDED, pack![start, size, 0u64, links, fragment, offset, NONE]),
        };
        body.extend(blocks.iter().flat_map(|block| block.size_field.to_le_bytes()));
        Ok((inode_type, body))
    }
}
