//! Writes an image from the store as one file.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context as _, Result};

use super::tee::write_hashed;
use crate::base::digest::Digest;
use crate::base::event::activity;
use crate::format::oci::Image;
use crate::format::sif;
use crate::ops::Context;
use crate::storage::store::Store;
use crate::system::atomic_file::{self, AtomicFile};

/// An image as one file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Sif,
    Sqsh,
}

impl Form {
    pub fn ending(self) -> &'static str {
        match self {
            Self::Sif => "sif",
            Self::Sqsh => "sqsh",
        }
    }
}

/// Writes `image` as one file, unless the file at `path` is that already. Returns the file's digest.
/// The file gets its name only if `approve`, which is asked last, succeeds.
pub fn write_file(
    context: &Context<'_>,
    image: &Image,
    form: Form,
    path: &Path,
    approve: impl FnOnce() -> Result<()>,
) -> Result<Digest> {
    let store = context.store;
    let place = std::path::absolute(path)?;
    let subject = (form.ending(), place.as_os_str());
    // Any write to the file, even one that restores its time, changes its ctime.
    let stamp = || {
        let file = path.metadata().ok()?;
        let state = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        Some(Digest::of_value(&(image.digest(), env!("CARGO_PKG_VERSION"), state)))
    };
    if let Some((noted, digest)) = store.note::<(Digest, Digest)>(&subject)
        && Some(noted) == stamp()
    {
        return Ok(digest);
    }
    let digest = activity(context.observer, &format!("write {}", path.display()), || {
        let (draft, digest) = convert(store, image, form, path)
            .with_context(|| format!("cannot write `{}`", path.display()))?;
        approve()?;
        draft.commit(path).map(|()| digest)
    })?;
    store.set_note(&subject, &(stamp(), digest))?;
    Ok(digest)
}

fn convert(store: &Store, image: &Image, form: Form, path: &Path) -> Result<(AtomicFile, Digest)> {
    let draft = AtomicFile::beside(
        path,
        if form == Form::Sif { atomic_file::EXECUTABLE } else { atomic_file::WRITABLE },
    )?;
    let digest = draft.fill(|file| {
        let write = if form == Form::Sif { sif::write } else { sif::write_for_enroot };
        write_hashed(file, |out| write(image, store.stack(&image.blobs())?, out))
    })?;
    Ok((draft, digest))
}
