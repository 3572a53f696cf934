//! OCI images: manifests, configs and layouts.
//!
//! The types are our own because an image's digest depends on their JSON: maps must be sorted, and a
//! base image's unknown fields must survive.

mod layout;
mod reference;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, Serialize};

pub use layout::Layout;
pub use reference::LayoutReference;

use crate::digest::Digest;

pub const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
pub const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
pub const GZIP_LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// The labels that imgbuild sets.
pub mod label {
    pub const TITLE: &str = "org.opencontainers.image.title";
    pub const DESCRIPTION: &str = "org.opencontainers.image.description";
    pub const TARGET: &str = "imgbuild.target";
    pub const TESTS: &str = "imgbuild.tests";
    pub const VERSION: &str = "imgbuild.version";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        let (platform, annotations) = Default::default();
        Self { media_type: media_type.into(), digest, size, platform, annotations }
    }

    pub fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self::new(media_type, Digest::of(bytes), bytes.len() as u64)
    }

    /// A layer as an OCI manifest lists it. Docker has its own names for the same bytes.
    pub fn as_oci_layer(&self) -> Self {
        let media_type = match self.media_type.as_str() {
            "application/vnd.docker.image.rootfs.diff.tar.gzip" => GZIP_LAYER_TYPE,
            "application/vnd.docker.image.rootfs.diff.tar" => {
                "application/vnd.oci.image.layer.v1.tar"
            }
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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: u32,
    #[serde(default)]
    pub media_type: String,
    pub config: Descriptor,
    #[serde(deserialize_with = "nullable")]
    pub layers: Vec<Descriptor>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created: Option<String>,
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default, deserialize_with = "nullable", rename = "config")]
    pub runtime: Runtime,
    pub rootfs: RootFs,
    #[serde(default, deserialize_with = "nullable")]
    pub history: Vec<History>,
}

impl Config {
    /// One entry for each layer. An image may have no history, and entries that made no layer.
    pub fn history_of_layers(&self) -> Vec<History> {
        let mut history: Vec<_> =
            self.history.iter().filter(|it| !it.empty_layer).cloned().collect();
        history.resize(self.rootfs.diff_ids.len(), History::default());
        history
    }
}

/// How a container starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Runtime {
    #[serde(deserialize_with = "nullable")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "String::is_empty")]
    pub working_dir: String,
    #[serde(deserialize_with = "nullable")]
    pub labels: BTreeMap<String, String>,
    #[serde(flatten)]
    pub other: BTreeMap<String, serde_json::Value>,
}

impl Runtime {
    pub fn variables(&self) -> BTreeMap<String, String> {
        let pairs = self.env.iter().filter_map(|variable| variable.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    /// The tests that the image carries.
    pub fn tests(&self) -> Result<Vec<crate::spec::Test>> {
        let json = self.labels.get(label::TESTS).map_or("[]", String::as_str);
        serde_json::from_str(json)
            .with_context(|| format!("the label `{}` is damaged", label::TESTS))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RootFs {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(deserialize_with = "nullable")]
    pub diff_ids: Vec<Digest>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created: Option<String>,
    pub created_by: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub empty_layer: bool,
}

/// Go writes an empty list or map as `null`.
fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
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
        let manifest = Manifest {
            schema_version: 2,
            media_type: MANIFEST_TYPE.into(),
            config: Descriptor::of(CONFIG_TYPE, &config_json),
            layers,
        };
        Ok(Self { manifest_json: serde_json::to_vec(&manifest)?, manifest, config, config_json })
    }

    pub fn parse(manifest_json: Vec<u8>, config_json: Vec<u8>) -> Result<Self> {
        let manifest: Manifest = serde_json::from_slice(&manifest_json).context("bad manifest")?;
        let config: Config = serde_json::from_slice(&config_json).context("bad image config")?;
        let (layers, listed) = (manifest.layers.len(), config.rootfs.diff_ids.len());
        anyhow::ensure!(layers == listed, "the manifest has {layers} layers, its config {listed}");
        Ok(Self { manifest, config, manifest_json, config_json })
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.manifest_json)
    }
}
