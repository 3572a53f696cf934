//! Where things lie in an OCI image layout.

use anyhow::Result;
pub use oci_spec::image::ANNOTATION_REF_NAME as TAG_ANNOTATION;

use super::{Image, index};
use crate::base::digest::Digest;

/// The file that marks a folder as a layout.
pub const MARKER: &str = "oci-layout";
pub const MARKER_CONTENT: &str = r#"{"imageLayoutVersion":"1.0.0"}"#;
pub const INDEX: &str = "index.json";
pub const BLOBS: &str = "blobs/sha256";

pub fn blob(digest: Digest) -> String {
    format!("{BLOBS}/{}", digest.hex())
}

/// The index of a layout that holds `image` alone. umoci needs it to have a tag.
pub fn index_for(image: &Image) -> Result<Vec<u8>> {
    index::to_json(vec![index::entry(&image.manifest_ref(), TAG_ANNOTATION, "latest")])
}
