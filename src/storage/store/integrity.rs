//! Finds the store's damaged files. Removing one is enough: what is missing is made again.

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::de::IgnoredAny;

use super::{Store, StoredFile, checksum, notes, step_results};
use crate::base::digest::Digest;
use crate::system::host;

impl Store {
    /// Reads all of `items`, and removes those that are damaged. Returns each with what was wrong.
    pub fn remove_damaged<'i>(
        &self,
        items: &'i [StoredFile],
    ) -> Result<Vec<(&'i StoredFile, &'static str)>> {
        let damaged: Vec<_> = items
            .par_iter()
            .filter_map(|item| match self.find_damage(item) {
                Ok(None) => None,
                Ok(Some(damage)) => Some(Ok((item, damage))),
                Err(error) => Some(Err(error)),
            })
            .collect::<Result<_>>()?;
        if !damaged.is_empty() {
            // Notes go first, since they vouch for SIFs and reports that may contain the damage.
            for note in items.iter().filter(|item| item.folder == "notes") {
                host::remove_if_present(&note.path)?;
            }
        }
        for (item, _) in &damaged {
            host::remove_if_present(&item.path)?;
        }
        Ok(damaged)
    }

    fn find_damage(&self, item: &StoredFile) -> Result<Option<&'static str>> {
        // fs_err would hide the number of an error.
        let read = || std::fs::read(&item.path);
        let (is_intact, damage) = match item.folder {
            "blobs" => (
                std::fs::File::open(&item.path)
                    .and_then(Digest::from_reader)
                    .map(|(digest, _)| digest == item.digest),
                "its content does not match its name",
            ),
            "indexes" => (
                read().map(|bytes| checksum::strip(&bytes).is_some()),
                "its checksum is wrong or missing",
            ),
            "notes" => (
                read().map(|bytes| notes::parse::<IgnoredAny>(&bytes).is_some()),
                "its checksum is wrong or missing",
            ),
            "results" => (read().map(|json| self.is_valid_result(&json)), "it is no step's result"),
            _ => return Ok(None),
        };
        match is_intact {
            Ok(is_intact) => Ok((!is_intact).then_some(damage)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(Some("it cannot be read")),
            Err(error) => Err(error).context(format!("cannot read `{}`", item.path.display())),
        }
    }

    fn is_valid_result(&self, json: &[u8]) -> bool {
        let Some(output) = step_results::parse(json) else { return false };
        output.blobs.iter().all(|blob| {
            self.indexed_diff_id(blob.descriptor.digest)
                .is_none_or(|diff_id| diff_id == blob.diff_id)
        })
    }
}
