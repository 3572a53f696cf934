//! Finds and opens any image, chooses a variant of it, and reads its files.

pub mod base_image;
pub mod choose_variant;
pub mod file_content;
pub mod files;
pub mod job_pins;
pub mod known_failures;
mod location;
mod name;
mod name_lock;
pub mod named_spec;
mod opened;
pub mod output_record;
pub mod outputs;
pub mod overrides;
pub mod record_file;
mod source;

pub use files::{Files, ScanMode};
pub use location::{Location, is_layout, read_layout};
pub use name::NameOrLocation;
pub use opened::{Opened, describe_sif};
pub use source::{Artifact, Source};
