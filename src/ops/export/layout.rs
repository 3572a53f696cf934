//! Writes an image from the store to a folder, as an OCI layout.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::oci::{Config, Image, Index, Manifest, label, layout};
use crate::storage::store::Store;
use crate::system::atomic_file::{self, AtomicFile};
use crate::system::host;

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
    atomic_file::write(&folder.join(marker), version.as_bytes())?;
    let mut wanted = BTreeSet::new();
    for json in [&image.config_json, &image.manifest_json] {
        let path = folder.join(layout::blob(Digest::of(json)));
        atomic_file::write(&path, json)?;
        wanted.insert(path);
    }
    for layer in &image.manifest.layers {
        let path = folder.join(layout::blob(layer.digest));
        link_or_copy(&store.blob_path(layer.digest), &path)?;
        wanted.insert(path);
    }
    let blobs = folder.join(layout::BLOBS);
    atomic_file::sync_folder(&blobs)?;
    atomic_file::write(&folder.join(layout::INDEX), &layout::index_for(image)?)?;

    [folder, &blobs].into_iter().try_for_each(atomic_file::sweep)?;
    let present = atomic_file::list_finished(&blobs)?.into_iter().map(|name| blobs.join(name));
    Ok(present
        .filter(|path| !wanted.contains(path))
        .try_for_each(|it| host::remove_if_present(&it))?)
}

/// Whether `folder` is missing, empty, or a layout of just one image that imgbuild built.
fn is_replaceable(folder: &Path) -> Result<bool> {
    // In this order: another builder may be starting the same layout.
    let is_empty = !folder.is_file() && atomic_file::list_finished(folder)?.is_empty();
    if !folder.join(layout::MARKER.0).is_file() {
        return Ok(is_empty);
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
    let stored = fs_err::metadata(blob)?;
    let present = path.metadata().ok();
    let identity = |file: &Metadata| (file.dev(), file.ino());
    if present.as_ref().map(identity) == Some(identity(&stored)) {
        return Ok(());
    }
    // The store may have replaced a damaged blob, which an old link would keep.
    if let Ok(link) = atomic_file::link_as_draft(blob, atomic_file::folder_of(path)) {
        return Ok(fs_err::rename(&link, path)?);
    } else if present.is_some_and(|file| file.len() == stored.len()) {
        return Ok(());
    }
    let draft = AtomicFile::new(atomic_file::folder_of(path), atomic_file::READ_ONLY)?;
    io::copy(&mut fs_err::File::open(blob)?.file(), &mut draft.file())
        .with_context(|| format!("cannot write `{}`", path.display()))?;
    draft.commit(path)
}
