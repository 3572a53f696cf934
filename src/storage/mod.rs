//! What imgbuild keeps on disk, and the sandbox in which steps run.

pub mod sandbox;
pub mod scratch;
pub mod store;
