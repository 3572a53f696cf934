//! Writes an image from the store to the disk: as a SIF, a squashfs, an archive or a layout.

mod direct_io;
mod file;
mod layout;
mod tee;

pub use file::{Form, write_file};
pub use layout::write_layout;
