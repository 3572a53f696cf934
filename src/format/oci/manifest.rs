//! A manifest lists the config and the blobs of one image or artifact.

use anyhow::{Context, Result, ensure};
use oci_spec::image::{Descriptor, ImageManifest, ImageManifestBuilder, MediaType, SCHEMA_VERSION};

use super::json::from_json;
use super::{BlobRef, label};

/// Runtimes can mount 127, so no real image comes near this.
const MAX_LAYERS: usize = 1000;

/// Makes a manifest, to be written with [`super::to_json`].
pub fn new(config: &BlobRef, layers: impl IntoIterator<Item = Descriptor>) -> ImageManifest {
    ImageManifestBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageManifest)
        .config(config.to_descriptor())
        .layers(layers.into_iter().collect::<Vec<_>>())
        .build()
        .expect("every required field is set")
}

/// What imgbuild needs of a manifest that it has read. Every digest in it is a SHA-256.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub media_type: MediaType,
    pub config: BlobRef,
    pub layers: Vec<BlobRef>,
    /// The GPU target of a SIF, whose config cannot name it.
    pub target: Option<String>,
}

impl Manifest {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let manifest: ImageManifest = from_json(json, "layers")
            .context("its manifest is not of OCI, or of Docker's schema 2")?;
        ensure!(manifest.layers().len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
        let stated_type = manifest.media_type().clone().filter(|stated| stated.as_ref() != "");
        Ok(Self {
            media_type: stated_type.unwrap_or(MediaType::ImageManifest),
            config: BlobRef::from_descriptor(manifest.config())?,
            layers: manifest
                .layers()
                .iter()
                .map(BlobRef::from_descriptor)
                .collect::<Result<_>>()?,
            target: manifest.annotations().as_ref().and_then(|all| all.get(label::TARGET).cloned()),
        })
    }
}
