//! Puts a blob into a folder outside the store, as a hard link if it can, and else as a copy.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::Store;
use crate::format::oci::BlobRef;
use crate::system::atomic_file::{self, AtomicFile};

impl Store {
    /// Blobs are read-only and never change, so the store and a layout can share one file.
    pub fn link_or_copy(&self, blob: &BlobRef, path: &Path) -> Result<()> {
        let before = fs_err::metadata(self.blob_path(blob.digest))?;
        let is_in_place = match path.metadata() {
            Ok(present) if is_same_file(&present, &before) => self.has_blob(blob.digest, blob.size),
            // It is a copy, or a link to a blob that the store has since replaced.
            Ok(_) => self.is_copy_of(blob, path)?,
            Err(_) => false,
        };
        if is_in_place {
            return Ok(());
        }
        let stored = self.hashed_path(blob.digest)?;
        let folder = atomic_file::parent_folder(path);
        if let Ok(link) = atomic_file::link_temporary(&stored, folder) {
            fs_err::rename(&link, path)?;
            // The link has changed the ctime, which is no reason to hash the blob again.
            let after = fs_err::metadata(&stored)?;
            if is_same_file(&after, &before) && after.modified()? == before.modified()? {
                self.record_intact(&stored, &after, blob.digest);
            }
            return Ok(());
        }
        let copy = AtomicFile::new(folder, atomic_file::READ_ONLY)?;
        io::copy(&mut fs_err::File::open(stored)?.file(), &mut copy.file())
            .with_context(|| format!("cannot write `{}`", path.display()))?;
        copy.commit(path)?;
        self.record_intact(path, &fs_err::metadata(path)?, blob.digest);
        Ok(())
    }
}

fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}
