//! squashfs 4.0, the file system inside a SIF.
//!
//! Only the tables are compressed anew, and the few fragments that hold bytes of a deleted file.

mod data;
mod inodes;
mod metadata;
mod reader;
mod writer;

pub use reader::{Contents, Listing};
pub use writer::Squashfs;

const SUPERBLOCK_SIZE: u64 = 96;
const ZLIB: u16 = 1;
const FLAG_NO_XATTRS: u16 = 0x200;
const ABSENT: u64 = u64::MAX;
/// A loop device rounds its size down, so the image is padded to a whole page.
const PADDING: u64 = 4096;

/// Concatenates the little-endian bytes of each field.
macro_rules! pack {
    ($($field:expr),* $(,)?) => { [$(&$field.to_le_bytes()[..]),*].concat() };
}
pub(crate) use pack;

#[cfg(test)]
mod tests;
