//! Writes an image from the store as one file: a SIF, or a squashfs for enroot.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};

use super::hashing_writer::write_hashed;
use crate::base::digest::Digest;
use crate::base::event::with_activity;
use crate::format::oci::Image;
use crate::format::sif;
use crate::image::file_content::{damage, has_additions};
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
    let key = note_key(format, path)?;
    if let Some(noted) = store.note::<Written>(&key)
        && let Ok(now) = Written::new(image, path, noted.digest)
        && (now.image, now.size) == (noted.image, noted.size)
    {
        if now == noted {
            return Ok(noted.digest);
        }
        // A job's hard link changes the ctime too. A new file would double the space that the job holds.
        if store.hash_file(path).is_ok_and(|(found, _)| found == noted.digest) {
            store.set_note(&key, &now)?;
            return Ok(noted.digest);
        }
    }
    let digest = with_activity(context.observer, &format!("write {}", path.display()), || {
        let (file, digest) = convert(store, image, format, path)
            .with_context(|| format!("cannot write `{}`", path.display()))?;
        approve()?;
        file.commit(path)?;
        Ok(digest)
    })?;
    store.set_note(&key, &Written::new(image, path, digest)?)?;
    Ok(digest)
}

/// Fails if `image` was written to this very SIF, and with another digest than `found`.
pub fn ensure_as_written(store: &Store, image: &Image, path: &Path, found: Digest) -> Result<()> {
    let Some(noted) = store.note::<Written>(&note_key(FileFormat::Sif, path)?) else {
        return Ok(());
    };
    let now = Written::new(image, path, found)?;
    let differs = (now.image, now.inode) == (noted.image, noted.inode) && found != noted.digest;
    ensure!(!differs || has_additions(path, noted.size), damage(path));
    Ok(())
}

fn note_key(format: FileFormat, path: &Path) -> Result<(&'static str, OsString)> {
    Ok((format.extension(), std::path::absolute(path)?.into()))
}

/// The store's note of a file that was written.
#[derive(PartialEq, Serialize, Deserialize)]
struct Written {
    /// The image, and the version of imgbuild that converted it.
    image: Digest,
    digest: Digest,
    inode: u64,
    size: u64,
    /// Any write to the file changes this, even one that restores its mtime.
    ctime: (i64, i64),
}

impl Written {
    fn new(image: &Image, path: &Path, digest: Digest) -> Result<Self> {
        let file = fs_err::metadata(path)?;
        Ok(Self {
            image: Digest::from_value(&(image.digest(), env!("CARGO_PKG_VERSION"))),
            digest,
            inode: file.ino(),
            size: file.len(),
            ctime: (file.ctime(), file.ctime_nsec()),
        })
    }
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
