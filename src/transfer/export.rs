//! Writes an image from the store to where the user wants it.

use std::collections::BTreeSet;
use std::io::{self, BufWriter};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::atomic::{self, Draft};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::event::{Observer, activity};
use crate::oci::{Config, Image, Index, Manifest, label, layout};
use crate::store::Store;
use crate::{host, sif};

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

/// Makes `folder` a layout that holds `image` alone. Until its index is replaced, it holds the old one.
pub fn write_layout(store: &Store, image: &Image, folder: &Path) -> Result<()> {
    ensure!(
        is_replaceable(folder)?,
        Diagnostic::bad_input(format!(
            "`{}` is in the way, and holds what imgbuild did not put there",
            folder.display()
        ))
        .hint("move it, or choose another folder with `-o`")
    );
    let (marker, version) = layout::MARKER;
    atomic::write(&folder.join(marker), version.as_bytes())?;
    let mut wanted = BTreeSet::new();
    for json in [&image.config_json, &image.manifest_json] {
        let path = folder.join(layout::blob(Digest::of(json)));
        atomic::write(&path, json)?;
        wanted.insert(path);
    }
    for layer in &image.manifest.layers {
        let path = folder.join(layout::blob(layer.digest));
        if !path.metadata().is_ok_and(|file| file.len() == layer.size) {
            link_or_copy(&store.blob_path(layer.digest), &path)?;
        }
        wanted.insert(path);
    }
    let blobs = folder.join(layout::BLOBS);
    atomic::sync_folder(&blobs)?;
    atomic::write(&folder.join(layout::INDEX), &layout::index_for(image)?)?;

    let present = host::list(&blobs)?.into_iter().map(|name| blobs.join(name));
    Ok(present.filter(|path| !wanted.contains(path)).try_for_each(fs_err::remove_file)?)
}

/// Whether `folder` is missing, empty, or a layout of just one image that imgbuild built.
fn is_replaceable(folder: &Path) -> Result<bool> {
    if !folder.join(layout::MARKER.0).is_file() {
        return Ok(!folder.is_file() && host::list(folder)?.is_empty());
    }
    let read = |digest| std::fs::read(folder.join(layout::blob(digest))).ok();
    let is_foreign = |digest| {
        let manifest = Manifest::parse(&read(digest)?).ok();
        let config =
            manifest.and_then(|it| serde_json::from_slice::<Config>(&read(it.config.digest)?).ok());
        Some(config.is_none_or(|config| !config.runtime.labels.contains_key(label::VERSION)))
    };
    Ok(
        match &Index::entries_of(host::read_if_present(&folder.join(layout::INDEX))?.as_deref())?[..]
        {
            [] => true,
            [only] => is_foreign(only.digest) != Some(true),
            _ => false,
        },
    )
}

/// Blobs are read-only and never change, so the store and a layout can share one file.
fn link_or_copy(blob: &Path, path: &Path) -> Result<()> {
    if std::fs::hard_link(blob, path).is_ok() {
        return Ok(());
    }
    let draft = Draft::new(atomic::folder_of(path), atomic::READ_ONLY)?;
    io::copy(&mut fs_err::File::open(blob)?.file(), &mut draft.file())
        .with_context(|| format!("cannot write `{}`", path.display()))?;
    draft.commit(path)
}

/// Writes `image` as one file, unless the file at `path` is that already. Returns the file's digest.
pub fn write_file(
    store: &Store,
    observer: &dyn Observer,
    image: &Image,
    form: Form,
    path: &Path,
) -> Result<Digest> {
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
    let label = format!("write {}", path.display());
    let digest = activity(observer, &label, || {
        convert(store, image, form, path)
            .with_context(|| format!("cannot write `{}`", path.display()))
    })?;
    store.set_note(&subject, &(stamp(), digest))?;
    Ok(digest)
}

fn convert(store: &Store, image: &Image, form: Form, path: &Path) -> Result<Digest> {
    let draft =
        Draft::beside(path, if form == Form::Sif { atomic::EXECUTABLE } else { atomic::WRITABLE })?;
    let write = if form == Form::Sif { sif::write } else { sif::write_for_enroot };
    write(
        image,
        store.stack(&image.blobs())?,
        &mut BufWriter::with_capacity(1 << 20, draft.file()),
    )?;

    // The disk syncs while the processor hashes.
    let (synced, hashed) = std::thread::scope(|scope| {
        let sync = scope.spawn(|| draft.file().sync_all());
        let hashed = fs_err::File::open(draft.path()).and_then(Digest::of_reader);
        (sync.join().expect("syncing does not panic"), hashed)
    });
    let (digest, _) = synced.and(hashed)?;
    draft.commit(path)?;
    Ok(digest)
}
