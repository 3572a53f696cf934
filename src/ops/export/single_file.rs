//! Writes an image from the store as one file: a SIF, or a squashfs for enroot.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context as _, Result};

use super::hashing_writer::write_hashed;
use crate::base::digest::Digest;
use crate::base::event::with_activity;
use crate::format::oci::Image;
use crate::format::sif;
use crate::image::outputs::Format;
use crate::ops::Context;
use crate::storage::store::Store;
use crate::system::atomic_file::{self, AtomicFile};

/// The format of an image that is a single file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileFormat {
    Sif,
    Sqsh,
}

impl FileFormat {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Sif => "sif",
            Self::Sqsh => "sqsh",
        }
    }
}

impl From<FileFormat> for Format {
    fn from(format: FileFormat) -> Self {
        match format {
            FileFormat::Sif => Self::Sif,
            FileFormat::Sqsh => Self::Sqsh,
        }
    }
}

/// Writes `image` as one file, unless the file at `path` is up to date. Returns the file's digest.
/// The file gets its name only if `approve`, which is called last, succeeds.
pub fn write_file(
    context: &Context<'_>,
    image: &Image,
    format: FileFormat,
    path: &Path,
    approve: impl FnOnce() -> Result<()>,
) -> Result<Digest> {
    let store = context.store;
    if let Some(digest) = written_digest(store, image, format, path)? {
        return Ok(digest);
    }
    let digest = with_activity(context.observer, &format!("write {}", path.display()), || {
        let (file, digest) = convert(store, image, format, path)
            .with_context(|| format!("cannot write `{}`", path.display()))?;
        approve()?;
        file.commit(path)?;
        Ok(digest)
    })?;
    store.set_note(&note_key(format, path)?, &(fingerprint(image, path), digest))?;
    Ok(digest)
}

/// The digest that the file at `path` had when `image` was written to it, if nothing has written to it since.
pub fn written_digest(
    store: &Store,
    image: &Image,
    format: FileFormat,
    path: &Path,
) -> Result<Option<Digest>> {
    let note = store.note::<(Digest, Digest)>(&note_key(format, path)?);
    Ok(note.filter(|(noted, _)| Some(*noted) == fingerprint(image, path)).map(|(_, digest)| digest))
}

fn note_key(format: FileFormat, path: &Path) -> Result<(&'static str, OsString)> {
    Ok((format.extension(), std::path::absolute(path)?.into()))
}

/// Any write to the file, even one that restores its time, changes its ctime.
fn fingerprint(image: &Image, path: &Path) -> Option<Digest> {
    let metadata = path.metadata().ok()?;
    let state = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
    Some(Digest::from_value(&(image.digest(), env!("CARGO_PKG_VERSION"), state)))
}

/// Writes `image` to a temporary file beside `path`.
fn convert(
    store: &Store,
    image: &Image,
    format: FileFormat,
    path: &Path,
) -> Result<(AtomicFile, Digest)> {
    let mode = match format {
        FileFormat::Sif => atomic_file::EXECUTABLE,
        FileFormat::Sqsh => atomic_file::WRITABLE,
    };
    let temporary = AtomicFile::beside(path, mode)?;
    let digest = temporary.write_with(|file| {
        write_hashed(file, |out| {
            let stack = store.stack(&image.blobs())?;
            match format {
                FileFormat::Sif => sif::write(image, stack, out),
                FileFormat::Sqsh => sif::write_for_enroot(image, stack, out),
            }
        })
    })?;
    Ok((temporary, digest))
}
