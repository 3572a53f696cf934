//! An image's config: how it starts, and which tars its blobs hold.
//!
//! These types are our own, because oci-spec's drop the settings of a base image that they do not know.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use oci_spec::image::{Arch, Os};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use super::label;
use crate::base::digest::Digest;
use crate::recipe::spec::{Test, Waiver};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created: Option<String>,
    pub architecture: Arch,
    pub os: Os,
    #[serde(default, deserialize_with = "null_as_default", rename = "config")]
    pub runtime: Runtime,
    pub rootfs: RootFs,
    #[serde(default, deserialize_with = "null_as_default")]
    pub history: Vec<History>,
}

impl Config {
    pub fn is_for_our_platform(&self) -> bool {
        self.architecture == Arch::Amd64 && self.os == Os::Linux
    }

    /// Returns one entry for each blob. An image may have no history, or entries that made no blob.
    pub fn history_of_blobs(&self) -> Vec<History> {
        let mut history: Vec<_> =
            self.history.iter().filter(|entry| !entry.empty_layer).cloned().collect();
        history.resize(self.rootfs.diff_ids.len(), History::default());
        history
    }
}

/// How a container starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Runtime {
    #[serde(deserialize_with = "null_as_default")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "null_as_default", skip_serializing_if = "String::is_empty")]
    pub working_dir: String,
    #[serde(deserialize_with = "null_as_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(flatten)]
    pub other: BTreeMap<String, serde_json::Value>,
}

impl Runtime {
    pub fn variables(&self) -> BTreeMap<String, String> {
        let pairs = self.env.iter().filter_map(|variable| variable.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    pub fn tests(&self) -> Result<Vec<Test>> {
        self.parse_label(label::TESTS)
    }

    pub fn waivers(&self) -> Result<Vec<Waiver>> {
        self.parse_label(label::WAIVERS)
    }

    fn parse_label<T: DeserializeOwned>(&self, label: &str) -> Result<Vec<T>> {
        let json = self.labels.get(label).map_or("[]", String::as_str);
        serde_json::from_str(json).with_context(|| format!("the label `{label}` is damaged"))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RootFs {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(deserialize_with = "null_as_default")]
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

impl History {
    /// In `created_by`, this stands before the label of one of imgbuild's steps.
    pub const STEP_PREFIX: &str = "imgbuild: ";
}

/// Go's tools write an empty list or map as `null`.
fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_settings_survive_which_oci_spec_drops() {
        let json =
            r#"{"Env":[],"Labels":{},"Healthcheck":{"Test":["NONE"]},"Shell":["/bin/bash"]}"#;
        let theirs: oci_spec::image::Config = serde_json::from_str(json).unwrap();
        assert!(!serde_json::to_string(&theirs).unwrap().contains("Healthcheck"));
        let ours: Runtime = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&ours).unwrap(), json);
    }
}
