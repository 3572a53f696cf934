//! Writes an image from the store to a folder, as an OCI layout.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::atomic::{self, Draft};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::host;
use crate::oci::{Config, Image, Index, Manifest, label, layout};
use crate::store::Store;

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
