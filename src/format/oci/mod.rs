//! OCI images: manifests, indexes, configs, layouts and references.
//!
//! Manifests and indexes are read and written with oci-spec's types.

mod blob_ref;
mod config;
mod image;
pub mod index;
mod json;
pub mod label;
pub mod layout;
pub mod manifest;
pub mod media_type;
mod reference;

pub use blob_ref::{Blob, BlobRef};
pub use config::{Config, History, RootFs, Runtime};
pub use image::Image;
pub use json::{EMPTY_JSON, MAX_JSON_SIZE, check_json_size, to_json};
pub use manifest::Manifest;
pub use oci_spec::image::{Descriptor, MediaType};
pub use reference::{DOCKER_HUB, LocalFormat, Name, Reference, is_tag};
