//! Writes an image from the store to the disk: as a SIF, a squashfs, an archive or a layout.

mod direct_io;
mod hashing_writer;
mod oci_layout;
mod replaceable;
mod single_file;

pub use oci_layout::write_layout;
pub use replaceable::ensure_replaceable;
pub use single_file::{FileFormat, ensure_as_written, write_file};
