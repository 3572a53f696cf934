//! Writes an image from the store as one file.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::tee::write_hashed;
use crate::atomic::{self, Draft, syncing_meanwhile};
use crate::digest::Digest;
use crate::engine::Engine;
use crate::event::activity;
use crate::oci::Image;
use crate::sif;
use crate::store::Store;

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

/// A file that is written, and not yet under its name.
pub struct Export<'a> {
    store: &'a Store,
    image: Digest,
    form: Form,
    path: PathBuf,
    /// None if the file at `path` is this one already.
    draft: Option<Draft>,
    digest: Digest,
}

impl<'a> Export<'a> {
    pub fn write(engine: &Engine<'a>, image: &Image, form: Form, path: &Path) -> Result<Self> {
        let store = engine.store;
        let noted = store.note::<(Digest, Digest)>(&subject(form, path)?);
        let (draft, digest) = match noted {
            Some((noted, digest)) if Some(noted) == stamp(image.digest(), path) => (None, digest),
            _ => activity(engine.observer, &format!("write {}", path.display()), || {
                let (draft, digest) = convert(store, image, form, path)
                    .with_context(|| format!("cannot write `{}`", path.display()))?;
                anyhow::Ok((Some(draft), digest))
            })?,
        };
        Ok(Self { store, image: image.digest(), form, path: path.into(), draft, digest })
    }

    /// Returns the file's digest.
    pub fn commit(self) -> Result<Digest> {
        let Self { store, image, form, path, draft, digest } = self;
        if let Some(draft) = draft {
            draft.commit(&path)?;
            store.set_note(&subject(form, &path)?, &(stamp(image, &path), digest))?;
        }
        Ok(digest)
    }
}

fn subject(form: Form, path: &Path) -> Result<impl Serialize> {
    Ok((form.ending(), std::path::absolute(path)?.into_os_string()))
}

/// Any write to the file, even one that restores its time, changes its ctime.
fn stamp(image: Digest, path: &Path) -> Option<Digest> {
    let file = path.metadata().ok()?;
    let state = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    Some(Digest::of_value(&(image, env!("CARGO_PKG_VERSION"), state)))
}

fn convert(store: &Store, image: &Image, form: Form, path: &Path) -> Result<(Draft, Digest)> {
    let draft =
        Draft::beside(path, if form == Form::Sif { atomic::EXECUTABLE } else { atomic::WRITABLE })?;
    let digest = syncing_meanwhile(draft.file(), |file| {
        let write = if form == Form::Sif { sif::write } else { sif::write_for_enroot };
        write_hashed(file, |out| write(image, store.stack(&image.blobs())?, out))
    })?;
    draft.file().sync_all()?;
    Ok((draft, digest))
}
