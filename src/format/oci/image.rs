//! An image without its blobs: a manifest and a config.

use anyhow::{Context, Result, ensure};
use oci_spec::image::MediaType;

use super::{Blob, BlobRef, Config, Manifest, label, manifest, media_type, to_json};
use crate::base::digest::Digest;
use crate::base::target::Target;

/// The JSON is kept as it was read, since digests are taken of it.
#[derive(Clone, Debug)]
pub struct Image {
    pub manifest: Manifest,
    pub config: Config,
    pub manifest_json: Vec<u8>,
    pub config_json: Vec<u8>,
}

impl Image {
    pub fn new(config: Config, blobs: &[Blob]) -> Result<Self> {
        let config_json = serde_json::to_vec(&config)?;
        let manifest_json = to_json(&manifest::new(
            &BlobRef::from_content(MediaType::ImageConfig, &config_json),
            blobs.iter().map(|blob| blob.descriptor.to_descriptor()),
        ))?;
        Ok(Self { manifest: Manifest::parse(&manifest_json)?, config, manifest_json, config_json })
    }

    pub fn parse(manifest_json: Vec<u8>, config_json: Vec<u8>) -> Result<Self> {
        let manifest = Manifest::parse(&manifest_json)?;
        let config: Config = serde_json::from_slice(&config_json).context("bad image config")?;
        let layers = manifest.layers.len();
        let listed = config.rootfs.diff_ids.len();
        ensure!(layers == listed, "the manifest has {layers} layers, its config {listed}");
        Ok(Self { manifest, config, manifest_json, config_json })
    }

    pub fn digest(&self) -> Digest {
        Digest::from_content(&self.manifest_json)
    }

    pub fn manifest_ref(&self) -> BlobRef {
        BlobRef::from_content(self.manifest.media_type.clone(), &self.manifest_json)
    }

    pub fn target(&self) -> Option<Target> {
        self.config.runtime.labels.get(label::TARGET)?.parse().ok()
    }

    /// The blobs, with the media types that they have in an OCI manifest.
    pub fn blobs(&self) -> Vec<Blob> {
        let layers = self.manifest.layers.iter().zip(&self.config.rootfs.diff_ids);
        let blobs = layers.map(|(layer, &diff_id)| {
            let media_type = media_type::docker_to_oci(&layer.media_type);
            Blob { descriptor: BlobRef { media_type, ..*layer }, diff_id }
        });
        blobs.collect()
    }
}
