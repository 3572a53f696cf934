//! From a step's key to its output.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Store;
use crate::digest::Digest;
use crate::oci::Descriptor;
use crate::plan::Key;

/// A layer as an image lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub descriptor: Descriptor,
    pub diff_id: Digest,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// Empty if the step changed nothing.
    pub blobs: Vec<Blob>,
    /// Whether the blobs are a whole image, with nothing beneath for a whiteout to hide.
    pub is_whole: bool,
}

impl Output {
    /// Equal for outputs that give a step the same files.
    pub fn content(&self) -> Digest {
        let tars: Vec<_> = self.blobs.iter().map(|blob| blob.diff_id).collect();
        Digest::of_value(&(tars, self.is_whole))
    }
}

impl Store {
    /// The output stored for `key`, if all of it is there.
    pub fn result(&self, key: Key) -> Option<Output> {
        let json = std::fs::read(self.path("results", key.0)).ok()?;
        let output: Output = serde_json::from_slice(&json).ok()?;
        let is_there = |blob: &Blob| self.has_blob(blob.descriptor.digest, blob.descriptor.size);
        output.blobs.iter().all(is_there).then_some(output)
    }

    /// Returns the output that now stands for `key`. The first one stored wins, so that builders who
    /// race on a script that is not deterministic go on from the same bytes.
    pub fn set_result(&self, key: Key, output: &Output) -> Result<Output> {
        let (path, json) = (self.path("results", key.0), serde_json::to_vec(output)?);
        self.draft_with(&json)?.commit_unless_present(&path)?;
        if let Some(first) = self.result(key) {
            return Ok(first);
        }
        self.draft_with(&json)?.commit(&path)?;
        self.result(key).context("the store lost a result as it was written")
    }
}
