//! Tells which blobs are here and match their digest. A damaged blob counts as missing, so whoever
//! needs it replaces it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Store;
use super::hash_records::Evidence;
use crate::base::digest::Digest;
use crate::base::parallel::try_for_each_index;
use crate::format::blob::Damaged;
use crate::format::oci::BlobRef;
use crate::system::atomic_file::AtomicFile;

impl Store {
    pub fn has_blob(&self, digest: Digest, size: u64) -> bool {
        self.blob_size(digest) == Some(size)
    }

    /// The size of a blob that is here, and has not been written to since it matched its digest.
    pub fn blob_size(&self, digest: Digest) -> Option<u64> {
        let path = self.blob_path(digest);
        let file = path.metadata().ok()?;
        let is_intact = self.is_read_only || self.matches(&path, &file, digest, Evidence::Record);
        is_intact.then_some(file.len())
    }

    /// Returns those of `blobs`, given by digest and size, that the store lacks. It hashes side by side.
    pub fn missing_blobs(
        &self,
        blobs: impl IntoIterator<Item = (Digest, u64)>,
    ) -> BTreeMap<Digest, u64> {
        let mut blobs: BTreeMap<_, _> = blobs.into_iter().collect();
        let must_hash = |digest: &Digest| {
            !self.is_read_only
                && self
                    .blob_path(*digest)
                    .metadata()
                    .is_ok_and(|file| self.lacks_record(*digest, &file))
        };
        let unknown: Vec<_> = blobs.keys().copied().filter(must_hash).collect();
        let hash = |index: usize| {
            self.blob_size(unknown[index]);
            Ok(())
        };
        try_for_each_index(unknown.len(), rayon::current_num_threads(), hash)
            .expect("a blob that cannot be read counts as missing");
        blobs.retain(|&digest, &mut size| !self.has_blob(digest, size));
        blobs
    }

    /// The path of a blob that this command has hashed, for a reader that checks nothing itself.
    pub fn hashed_path(&self, digest: Digest) -> Result<PathBuf> {
        let path = self.blob_path(digest);
        self.ensure_hashed(&path, digest)?;
        Ok(path)
    }

    /// Fails unless this command has seen the file at `path` match `digest`. It may lie anywhere.
    pub fn ensure_hashed(&self, path: &Path, digest: Digest) -> Result<()> {
        let file = fs_err::metadata(path)?;
        ensure!(self.matches(path, &file, digest, Evidence::Hash), Damaged(path.into()));
        Ok(())
    }

    /// Hashes a file outside the store, so that [`Self::ensure_hashed`] need not do that again.
    pub fn hash_file(&self, path: &Path) -> io::Result<(Digest, u64)> {
        let file = fs_err::File::open(path)?;
        let before = file.metadata()?;
        let (digest, size) = Digest::from_reader(file)?;
        self.record_intact(path, &before, digest);
        Ok((digest, size))
    }

    /// Whether a file outside the store holds `blob`, by the same evidence as [`Self::has_blob`].
    pub fn is_copy_of(&self, blob: &BlobRef, path: &Path) -> io::Result<bool> {
        let copy = fs_err::metadata(path)?;
        Ok(copy.len() == blob.size && self.matches(path, &copy, blob.digest, Evidence::Record))
    }

    /// Stores `file`, which the caller has hashed, as the blob `digest`.
    pub fn commit_blob(&self, file: AtomicFile, digest: Digest) -> Result<()> {
        let path = self.blob_path(digest);
        file.commit(&path)?;
        self.record_intact(&path, &fs_err::metadata(&path)?, digest);
        Ok(())
    }
}
