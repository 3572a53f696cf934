//! Writes an image from the store to a folder, as an OCI layout.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::oci::{Config, Image, Manifest, index, label, layout};
use crate::storage::store::Store;
use crate::system::atomic_file::{self, AtomicFile};
use crate::system::host;

/// Makes `folder` a layout that holds `image` alone. The old image stays valid until the index is replaced.
pub fn write_layout(store: &Store, image: &Image, folder: &Path) -> Result<()> {
    ensure!(
        is_replaceable(folder)?,
        Diagnostic::bad_input(format!(
            "`{}` is in the way, and holds what imgbuild did not put there",
            folder.display()
        ))
        .hint("move it, or choose another folder with `-o`")
    );
    atomic_file::write(&folder.join(layout::MARKER), layout::MARKER_CONTENT.as_bytes())?;
    let mut wanted = BTreeSet::new();
    for json in [&image.config_json, &image.manifest_json] {
        let path = folder.join(layout::blob(Digest::from_content(json)));
        atomic_file::write(&path, json)?;
        wanted.insert(path);
    }
    for blob in &image.manifest.layers {
        let path = folder.join(layout::blob(blob.digest));
        link_or_copy(&store.blob_path(blob.digest), &path)?;
        wanted.insert(path);
    }
    let blobs = folder.join(layout::BLOBS);
    atomic_file::sync_folder(&blobs)?;
    atomic_file::write(&folder.join(layout::INDEX), &layout::index_for(image)?)?;

    atomic_file::remove_stale_temp_files(folder)?;
    atomic_file::remove_stale_temp_files(&blobs)?;
    for name in atomic_file::list_finished(&blobs)? {
        let path = blobs.join(name);
        if !wanted.contains(&path) {
            host::remove_if_present(&path)?;
        }
    }
    Ok(())
}

/// Whether `folder` is missing, empty, or a layout of just one image that imgbuild built.
fn is_replaceable(folder: &Path) -> Result<bool> {
    // The listing must come before the test for the marker: another builder may be starting the same layout.
    let is_empty = !folder.is_file() && atomic_file::list_finished(folder)?.is_empty();
    if !folder.join(layout::MARKER).is_file() {
        return Ok(is_empty);
    }
    let json = host::read_if_present(&folder.join(layout::INDEX))?;
    Ok(match &index::parse_if_present(json.as_deref())?[..] {
        [] => true,
        [only] => !is_from_other_tool(folder, index::digest(only)?),
        _ => false,
    })
}

/// An image whose manifest is missing does not count as another tool's, since nothing is lost with it.
fn is_from_other_tool(folder: &Path, manifest_digest: Digest) -> bool {
    let read = |digest| std::fs::read(folder.join(layout::blob(digest))).ok();
    let Some(manifest) = read(manifest_digest) else { return false };
    let config: Option<Config> = Manifest::parse(&manifest)
        .ok()
        .and_then(|manifest| serde_json::from_slice(&read(manifest.config.digest)?).ok());
    config.is_none_or(|config| !config.runtime.labels.contains_key(label::VERSION))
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
    if let Ok(link) = atomic_file::link_temporary(blob, atomic_file::parent_folder(path)) {
        return Ok(fs_err::rename(&link, path)?);
    }
    if present.is_some_and(|file| file.len() == stored.len()) {
        return Ok(());
    }
    let copy = AtomicFile::new(atomic_file::parent_folder(path), atomic_file::READ_ONLY)?;
    io::copy(&mut fs_err::File::open(blob)?.file(), &mut copy.file())
        .with_context(|| format!("cannot write `{}`", path.display()))?;
    copy.commit(path)
}
