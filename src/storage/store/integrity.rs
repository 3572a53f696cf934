//! Finds the store's damaged files. Dropping one is enough: what is missing is made again.

use anyhow::Result;
use rayon::prelude::*;

use super::{Item, Output, Store, blobs};
use crate::base::digest::Digest;
use crate::system::host;

impl Store {
    /// Reads `items` whole, and drops those that are damaged. Returns each with its fault.
    pub fn drop_damaged<'i>(&self, items: &'i [Item]) -> Result<Vec<(&'i Item, &'static str)>> {
        let examine = |item| self.fault(item).map(|fault| fault.map(|it| (item, it))).transpose();
        let damaged: Vec<_> = items.par_iter().filter_map(examine).collect::<Result<_>>()?;
        // They vouch for SIFs and reports that may have been made of the damage. So they go first.
        for note in items.iter().filter(|it| it.folder == "notes" && !damaged.is_empty()) {
            host::remove_if_present(&note.path)?;
        }
        damaged.iter().try_for_each(|(item, _)| host::remove_if_present(&item.path))?;
        Ok(damaged)
    }

    fn fault(&self, item: &Item) -> Result<Option<&'static str>> {
        let whole = || fs_err::read(&item.path);
        let (is_sound, fault) = match item.folder {
            "blobs" => (
                (fs_err::File::open(&item.path).and_then(|it| Digest::of_reader(it.file())))
                    .map(|(digest, _)| digest == item.digest),
                "its content does not match its name",
            ),
            "indexes" => {
                (whole().map(|it| blobs::is_sealed(&it)), "its checksum is wrong or missing")
            }
            "results" => (whole().map(|it| self.is_result(&it)), "it is no step's result"),
            _ => return Ok(None),
        };
        match is_sound {
            Ok(is_sound) => Ok((!is_sound).then_some(fault)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) if error.raw_os_error() == Some(libc::EIO) => Ok(Some("it cannot be read")),
            Err(error) => Err(error.into()),
        }
    }

    fn is_result(&self, json: &[u8]) -> bool {
        serde_json::from_slice(json).is_ok_and(|output: Output| {
            let tar_of = |blob: &crate::format::oci::Blob| self.indexed_tar(blob.descriptor.digest);
            output.blobs.iter().all(|blob| tar_of(blob).is_none_or(|tar| tar == blob.diff_id))
        })
    }
}
