//! Where things lie in an OCI image layout.

use anyhow::Result;

use super::{Descriptor, Image, Index, Platform};
use crate::base::digest::Digest;

/// The name and the content of the file that marks a folder as a layout.
pub const MARKER: (&str, &str) = ("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
pub const INDEX: &str = "index.json";
pub const BLOBS: &str = "blobs/sha256";
pub const TAG_ANNOTATION: &str = "org.opencontainers.image.ref.name";

pub fn blob(digest: Digest) -> String {
    format!("{BLOBS}/{}", digest.hex())
}

/// The index of a layout that holds `image` alone. umoci needs it to have a tag.
pub fn index_for(image: &Image) -> Result<Vec<u8>> {
    let annotations = [(TAG_ANNOTATION.into(), "latest".into())].into();
    let manifest =
        Descriptor { platform: Some(Platform::default()), annotations, ..image.descriptor() };
    Ok(serde_json::to_vec(&Index::new(vec![manifest]))?)
}
