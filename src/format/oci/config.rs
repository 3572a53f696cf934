//! An image's config: how it starts, and which tars its layers are.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Platform, label, nullable};
use crate::base::digest::Digest;
use crate::recipe::spec::{Test, Waiver};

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
    pub fn history_of_blobs(&self) -> Vec<History> {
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

    pub fn tests(&self) -> Result<Vec<Test>> {
        self.list_in(label::TESTS)
    }

    pub fn waivers(&self) -> Result<Vec<Waiver>> {
        self.list_in(label::WAIVERS)
    }

    fn list_in<T: DeserializeOwned>(&self, label: &str) -> Result<Vec<T>> {
        let json = self.labels.get(label).map_or("[]", String::as_str);
        serde_json::from_str(json).with_context(|| format!("the label `{label}` is damaged"))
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

impl History {
    /// In `created_by`, the name of our step follows it.
    pub const STEP_PREFIX: &str = "imgbuild: ";
}
