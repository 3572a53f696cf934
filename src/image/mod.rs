//! Finds and opens any image, chooses a variant of it, and reads its files.

pub mod base_image;
pub mod choose_variant;
pub mod files;
mod location;
mod name;
mod opened;
pub mod outputs;
mod source;

pub use files::{Files, ScanMode};
pub use location::{Location, is_layout};
pub use name::NameOrLocation;
pub use opened::{Opened, describe_sif};
pub use source::{Artifact, Source};
