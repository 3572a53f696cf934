//! Names a blob by its SHA-256, which is how the store and the downloader know it.

use anyhow::Result;
use oci_spec::image::{Descriptor, MediaType, Sha256Digest};
use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;

/// The part of a descriptor that identifies a blob. Step results store it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BlobRef {
    pub media_type: MediaType,
    pub digest: Digest,
    pub size: u64,
}

impl BlobRef {
    pub fn new(media_type: impl Into<MediaType>, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.into(), digest, size }
    }

    pub fn from_content(media_type: impl Into<MediaType>, bytes: &[u8]) -> Self {
        Self::new(media_type, Digest::from_content(bytes), bytes.len() as u64)
    }

    /// Fails for a digest of any other algorithm than SHA-256.
    pub fn from_descriptor(descriptor: &Descriptor) -> Result<Self> {
        let digest = descriptor.digest().as_ref().parse()?;
        Ok(Self::new(descriptor.media_type().clone(), digest, descriptor.size()))
    }

    pub fn to_descriptor(&self) -> Descriptor {
        let digest: Sha256Digest = self.digest.hex().parse().expect("it is 64 hex digits");
        Descriptor::new(self.media_type.clone(), self.size, digest)
    }

    pub fn to_annotated_descriptor(&self, name: &str, value: &str) -> Descriptor {
        let mut descriptor = self.to_descriptor();
        descriptor.set_annotations(Some([(name.into(), value.into())].into()));
        descriptor
    }
}

/// A blob that holds files: what the OCI specification calls a layer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub descriptor: BlobRef,
    /// The digest of the uncompressed tar.
    pub diff_id: Digest,
}
