//! Opens any image, chooses a variant of it, and reads its files.

pub mod base_image;
pub mod files;
pub mod opened;
pub mod source;

pub use files::{Depth, Files};
pub use opened::Opened;
pub use source::Source;
