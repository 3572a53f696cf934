//! imgbuild exports only `main`, so its parsers, and what they use, are compiled here once more.
#![allow(dead_code, private_interfaces)]

pub use imgbuild::*;

#[path = "../src"]
mod imgbuild {
    pub mod binary;
    pub mod compression;
    pub mod diagnostic;
    pub mod digest;
    pub mod layer;
    pub mod lock;
    pub mod oci;
    pub mod region;
    pub mod sbom;
    pub mod shell;
    pub mod sif;
    pub mod slots;
    pub mod spec;
    pub mod squashfs;
    pub mod target;
    pub mod tree;
}
