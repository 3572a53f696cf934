//! The build cache, which maps a step's key to its output.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Store;
use crate::base::digest::Digest;
use crate::base::target::{Fit, GpuCode, Target};
use crate::format::oci::Blob;
use crate::recipe::plan::CacheKey;

/// The key under which a stored result has the digest of its other keys. Earlier releases ignore it.
const CHECKSUM: &str = "checksum";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// There are no blobs if the step changed nothing.
    pub blobs: Vec<Blob>,
    /// Whether the blobs are a whole image, with nothing beneath for a whiteout to hide.
    #[serde(rename = "is_whole")]
    pub is_complete_image: bool,
    /// Whether the output, or something that it was built on, was made in an earlier build's folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_resumed: bool,
    /// The blobs, by position, that hold one GPU's kernel files.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub only_for: BTreeMap<usize, GpuCode>,
    /// The Python packages that a script replaced or removed, with their old versions.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replaced: BTreeMap<String, String>,
}

impl Output {
    /// Returns a digest that is equal for outputs that give a step the same files.
    pub fn content_digest(&self) -> Digest {
        let diff_ids: Vec<_> = self.blobs.iter().map(|blob| blob.diff_id).collect();
        Digest::from_value(&(diff_ids, self.is_complete_image, self.is_resumed))
    }

    /// Returns the output without the blobs that are of no use to `target`.
    pub fn for_target(&self, target: Option<&Target>) -> Self {
        let mut kept = Self {
            is_complete_image: self.is_complete_image,
            is_resumed: self.is_resumed,
            ..Self::default()
        };
        for (number, blob) in self.blobs.iter().enumerate() {
            let code = self.only_for.get(&number);
            if code.zip(target).is_none_or(|(code, target)| code.fit(target) != Fit::No) {
                kept.push(blob.clone(), code.cloned());
            }
        }
        kept
    }

    /// Splits the output into its GPU-neutral part and one part for each GPU. No part is empty.
    pub fn parts(&self) -> Vec<Self> {
        let mut parts: BTreeMap<_, Self> = BTreeMap::new();
        for (number, blob) in self.blobs.iter().enumerate() {
            let part = parts.entry(self.only_for.get(&number)).or_default();
            part.blobs.push(blob.clone());
            part.is_complete_image = self.is_complete_image;
        }
        parts.into_values().collect()
    }

    pub fn push(&mut self, blob: Blob, only_for: Option<GpuCode>) {
        if let Some(code) = only_for {
            self.only_for.insert(self.blobs.len(), code);
        }
        self.blobs.push(blob);
    }

    pub fn digests_and_sizes(&self) -> impl Iterator<Item = (Digest, u64)> {
        self.blobs.iter().map(|blob| (blob.descriptor.digest, blob.descriptor.size))
    }

    pub fn size(&self) -> u64 {
        self.blobs.iter().map(|blob| blob.descriptor.size).sum()
    }
}

impl Store {
    /// The output stored for `key`. Its blobs need not be here: a key is made of digests alone, so a
    /// step that only others were built on never has to be fetched.
    pub fn result(&self, key: CacheKey) -> Option<Output> {
        parse(&std::fs::read(self.path("results", key.0)).ok()?)
    }

    pub fn has_output(&self, output: &Output) -> bool {
        self.missing_blobs(output.digests_and_sizes()).is_empty()
    }

    /// The output stored for `key`, if all of its blobs are here too.
    pub fn complete_result(&self, key: CacheKey) -> Option<Output> {
        self.result(key).filter(|output| self.has_output(output))
    }

    /// Stores `output` for `key`, and returns the output to use. The first one stored wins, so that
    /// builders who race on a script that is not deterministic go on from the same bytes.
    pub fn set_result(&self, key: CacheKey, output: &Output) -> Result<Output> {
        let path = self.path("results", key.0);
        let mut keys = serde_json::to_value(output)?;
        keys[CHECKSUM] = Digest::from_value(&keys).to_string().into();
        let json = serde_json::to_vec(&keys)?;
        self.file_with_content(&json)?.commit_unless_present(&path)?;
        if let Some(first) =
            self.result(key).filter(|first| first == output || self.has_output(first))
        {
            return Ok(first);
        }
        self.file_with_content(&json)?.commit(&path)?;
        self.result(key).context("the store lost a result as it was written")
    }
}

/// Returns `None` for a result that is damaged. An earlier release's result has no checksum.
pub(super) fn parse(json: &[u8]) -> Option<Output> {
    let mut keys: Map<String, Value> = serde_json::from_slice(json).ok()?;
    let checksum = keys.shift_remove(CHECKSUM);
    if checksum.is_some_and(|checksum| checksum != Digest::from_value(&keys).to_string()) {
        return None;
    }
    serde_json::from_value(keys.into()).ok()
}
