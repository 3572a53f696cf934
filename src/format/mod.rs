//! File formats: bytes in, bytes out.

pub mod binary;
pub mod blob;
pub mod compression;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
pub mod oci;
pub mod sbom;
pub mod sif;
pub mod signature;
pub mod squashfs;
pub mod tree;
