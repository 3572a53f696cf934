//! What earlier runs noted for later ones. A note may be lost, and a damaged one counts as lost.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Store, checksum};
use crate::base::digest::Digest;

impl Store {
    /// Reads what an earlier run noted under `key`.
    pub fn note<T: DeserializeOwned>(&self, key: &impl Serialize) -> Option<T> {
        parse(&std::fs::read(self.path("notes", Digest::from_value(key))).ok()?)
    }

    pub fn set_note(&self, key: &impl Serialize, note: &impl Serialize) -> Result<()> {
        let path = self.path("notes", Digest::from_value(key));
        let bytes = checksum::append(serde_json::to_vec(note)?);
        if std::fs::read(&path).is_ok_and(|old| old == bytes) {
            return Ok(());
        }
        self.file_with_content(&bytes)?.commit(&path)
    }
}

/// An earlier release's note has no checksum. A note that ends in a wrong one is no JSON.
pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    serde_json::from_slice(checksum::strip(bytes).unwrap_or(bytes)).ok()
}
