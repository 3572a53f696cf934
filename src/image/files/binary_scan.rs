//! Finds the binaries among an image's files, and parses them. The store keeps each blob's scan.

use anyhow::Result;
use rayon::prelude::*;

use super::contents::{Contents, FileLocation};
use crate::format::binary::{BINARY_INFO_VERSION, BinaryInfo};
use crate::format::blob::{FILES_PER_TASK, IndexedBlob};
use crate::format::tree::{Entry, Origin};
use crate::storage::store::Store;

impl Contents {
    /// Parses the binaries among `files`, on all cores.
    pub fn scan_binaries(&self, files: &[FileLocation]) -> Result<Vec<(Origin, BinaryInfo)>> {
        let scan = |batch: &[FileLocation]| {
            let parsed = batch.iter().zip(self.read_each(batch, BinaryInfo::parse)?);
            Ok(parsed.filter_map(|(file, binary_info)| Some((file.origin, binary_info?))).collect())
        };
        let batches: Result<Vec<Vec<_>>> = files.par_chunks(FILES_PER_TASK).map(scan).collect();
        Ok(batches?.into_iter().flatten().collect())
    }

    /// Like [`Self::scan_binaries`] for the whole blob at position `number`, which is read only once.
    pub fn scan_blob(
        &self,
        store: &Store,
        blob: &IndexedBlob,
        number: usize,
    ) -> Result<Vec<(Origin, BinaryInfo)>> {
        let origin = |entry| Origin { blob: number, entry };
        let scan = || {
            let sizes = blob.index.entries.iter().map(Entry::size).enumerate();
            let files: Vec<_> = sizes
                .filter(|&(_, size)| size > 0)
                .map(|(entry, size)| FileLocation { origin: origin(entry), size })
                .collect();
            let scanned = self.scan_binaries(&files)?;
            Ok(scanned
                .into_iter()
                .map(|(origin, binary_info)| (origin.entry, binary_info))
                .collect())
        };
        let by_entry: Vec<(usize, BinaryInfo)> =
            store.cached_for_blob(blob, ("facts", BINARY_INFO_VERSION), scan)?;
        Ok(by_entry.into_iter().map(|(entry, binary_info)| (origin(entry), binary_info)).collect())
    }
}
