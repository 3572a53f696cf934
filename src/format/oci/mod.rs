//! OCI images: manifests, configs and layouts.
//!
//! The types are our own because an image's digest depends on their JSON: maps must be sorted, and a
//! base image's unknown fields must survive.

mod config;
pub mod layout;
mod reference;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, Serialize};

pub use config::{Config, History, RootFs, Runtime};
pub use reference::{DOCKER_HUB, LocalFormat, Name, Reference, is_tag};

use crate::base::digest::Digest;
use crate::base::target::Target;

pub const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
pub const GZIP_LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
pub const PLAIN_LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";
/// The config of an artifact that needs none.
pub const EMPTY_TYPE: &str = "application/vnd.oci.empty.v1+json";
pub const EMPTY_JSON: &[u8] = b"{}";
pub const SIF_CONFIG_TYPE: &str = "application/vnd.sylabs.sif.config.v1+json";
/// The second is misspelt in images that old versions of Singularity pushed.
pub const SIF_LAYER_TYPES: [&str; 2] =
    ["application/vnd.sylabs.sif.layer.v1.sif", "appliciation/vnd.sylabs.sif.layer.tar"];
const DOCKER_MANIFEST_TYPE: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const INDEX_TYPES: [&str; 2] =
    [INDEX_TYPE, "application/vnd.docker.distribution.manifest.list.v2+json"];
pub const MANIFEST_TYPES: [&str; 4] =
    [MANIFEST_TYPE, DOCKER_MANIFEST_TYPE, INDEX_TYPES[0], INDEX_TYPES[1]];

/// Four times what registries must accept for a manifest.
pub const MAX_JSON_SIZE: u64 = 16 << 20;
/// Runtimes mount 127.
const MAX_LAYERS: usize = 1000;

pub fn check_json_size(size: u64) -> Result<()> {
    anyhow::ensure!(size <= MAX_JSON_SIZE, "a manifest or a config is larger than 16 MiB");
    Ok(())
}

/// The labels that imgbuild sets.
pub mod label {
    pub const TITLE: &str = "org.opencontainers.image.title";
    pub const DESCRIPTION: &str = "org.opencontainers.image.description";
    pub const TARGET: &str = "imgbuild.target";
    pub const RECIPE: &str = "imgbuild.recipe";
    pub const RESUMED: &str = "imgbuild.resumed";
    pub const TESTS: &str = "imgbuild.tests";
    pub const VERSION: &str = "imgbuild.version";
    pub const WAIVERS: &str = "imgbuild.waivers";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact_type: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        let (platform, artifact_type, annotations) = Default::default();
        Self { media_type: media_type.into(), digest, size, platform, artifact_type, annotations }
    }

    pub fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self::new(media_type, Digest::from_content(bytes), bytes.len() as u64)
    }

    /// A layer as an OCI manifest lists it. Docker has its own names for the same bytes.
    pub fn as_oci_layer(&self) -> Self {
        let media_type = match self.media_type.as_str() {
            "application/vnd.docker.image.rootfs.diff.tar.gzip" => GZIP_LAYER_TYPE,
            "application/vnd.docker.image.rootfs.diff.tar" => PLAIN_LAYER_TYPE,
            other => other,
        };
        Self::new(media_type, self.digest, self.size)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub architecture: String,
    pub os: String,
}

impl Default for Platform {
    /// The only platform that imgbuild builds for.
    fn default() -> Self {
        Self { architecture: "amd64".into(), os: "linux".into() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    pub schema_version: u32,
    #[serde(default)]
    pub media_type: String,
    #[serde(deserialize_with = "nullable")]
    pub manifests: Vec<Descriptor>,
}

impl Index {
    pub fn new(manifests: Vec<Descriptor>) -> Self {
        Self { schema_version: 2, media_type: INDEX_TYPE.into(), manifests }
    }

    /// The entries of an index that may not exist.
    pub fn entries_of(json: Option<&[u8]>) -> Result<Vec<Descriptor>> {
        let index =
            json.map(serde_json::from_slice::<Self>).transpose().context("bad image index")?;
        Ok(index.map(|index| index.manifests).unwrap_or_default())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: u32,
    #[serde(default)]
    pub media_type: String,
    pub config: Descriptor,
    #[serde(deserialize_with = "nullable")]
    pub layers: Vec<Descriptor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact_type: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<Descriptor>,
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Manifest {
    pub fn new(config: Descriptor, layers: Vec<Descriptor>) -> Self {
        let (artifact_type, subject, annotations) = Default::default();
        Self {
            schema_version: 2,
            media_type: MANIFEST_TYPE.into(),
            config,
            layers,
            artifact_type,
            subject,
            annotations,
        }
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let manifest: Self = serde_json::from_slice(json)
            .context("its manifest is not of OCI, or of Docker's schema 2")?;
        anyhow::ensure!(
            manifest.layers.len() <= MAX_LAYERS,
            "it has more than {MAX_LAYERS} layers"
        );
        Ok(manifest)
    }
}

/// Go writes an empty list or map as `null`.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// A layer as an image lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub descriptor: Descriptor,
    pub diff_id: Digest,
}

/// An image without its layers. The JSON is kept as it was, since digests are taken of it.
#[derive(Clone, Debug)]
pub struct Image {
    pub manifest: Manifest,
    pub config: Config,
    pub manifest_json: Vec<u8>,
    pub config_json: Vec<u8>,
}

impl Image {
    pub fn new(config: Config, layers: Vec<Descriptor>) -> Result<Self> {
        let config_json = serde_json::to_vec(&config)?;
        let manifest = Manifest::new(Descriptor::of(CONFIG_TYPE, &config_json), layers);
        Ok(Self { manifest_json: serde_json::to_vec(&manifest)?, manifest, config, config_json })
    }

    pub fn parse(manifest_json: Vec<u8>, config_json: Vec<u8>) -> Result<Self> {
        let manifest = Manifest::parse(&manifest_json)?;
        let config: Config = serde_json::from_slice(&config_json).context("bad image config")?;
        let layers = manifest.layers.len();
        let listed = config.rootfs.diff_ids.len();
        anyhow::ensure!(layers == listed, "the manifest has {layers} layers, its config {listed}");
        Ok(Self { manifest, config, manifest_json, config_json })
    }

    pub fn digest(&self) -> Digest {
        Digest::from_content(&self.manifest_json)
    }

    pub fn descriptor(&self) -> Descriptor {
        let stated = Some(self.manifest.media_type.as_str()).filter(|it| !it.is_empty());
        Descriptor::of(stated.unwrap_or(MANIFEST_TYPE), &self.manifest_json)
    }

    pub fn target(&self) -> Option<Target> {
        self.config.runtime.labels.get(label::TARGET)?.parse().ok()
    }

    pub fn blobs(&self) -> Vec<Blob> {
        let layers = self.manifest.layers.iter().zip(&self.config.rootfs.diff_ids);
        layers
            .map(|(descriptor, &diff_id)| Blob { descriptor: descriptor.as_oci_layer(), diff_id })
            .collect()
    }
}
