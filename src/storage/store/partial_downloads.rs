//! The files in which interrupted downloads wait to be resumed.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Store;
use crate::base::digest::Digest;
use crate::system::atomic_file;

impl Store {
    /// Each node has its own partial file, since a lock may not show on other nodes.
    fn partial_path(&self, digest: Digest) -> PathBuf {
        self.path("partial", Digest::from_content(digest.hex() + &atomic_file::node_suffix()))
    }

    /// Opens what an interrupted download left of this blob. The caller must hold the blob's lock.
    pub fn open_partial(&self, digest: Digest) -> Option<File> {
        self.group.open(&self.partial_path(digest)).ok()
    }

    /// Moves a complete and verified download into `blobs/`.
    pub fn commit_partial(&self, digest: Digest, file: &File) -> Result<()> {
        let partial = self.partial_path(digest);
        let blob = self.blob_path(digest);
        file.sync_all().with_context(|| format!("cannot write `{}`", partial.display()))?;
        fs_err::rename(partial, &blob)?;
        // This comes last, since a read-only download could not be resumed. It works only for the owner.
        let mut permissions = file.metadata()?.permissions();
        permissions.set_readonly(true);
        file.set_permissions(permissions).ok();
        atomic_file::sync_folder(atomic_file::parent_folder(&blob))?;
        self.record_intact(&blob, &file.metadata()?, digest);
        Ok(())
    }
}
