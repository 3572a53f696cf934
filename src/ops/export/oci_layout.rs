//! Writes an image from the store to a folder, as an OCI layout.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::oci::{Config, Image, Manifest, index, label, layout};
use crate::storage::store::Store;
use crate::system::atomic_file;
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
        store.link_or_copy(blob, &path)?;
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
    let path = folder.join(layout::INDEX);
    let json = host::read_if_present(&path)?;
    let images = index::parse_if_present(json.as_deref()).with_context(|| {
        Diagnostic::failure(format!("cannot read `{}`", path.display()))
            .hint("delete the layout, or choose another folder with `-o`")
    })?;
    Ok(match &images[..] {
        [] => true,
        [only] => !is_from_other_tool(folder, index::digest(only)?),
        _ => false,
    })
}

/// An image whose manifest or config is missing or damaged is lost already, and counts as nobody's.
fn is_from_other_tool(folder: &Path, manifest_digest: Digest) -> bool {
    let read = |digest| {
        let json = std::fs::read(folder.join(layout::blob(digest))).ok()?;
        (Digest::from_content(&json) == digest).then_some(json)
    };
    let Some(manifest) = read(manifest_digest) else { return false };
    let Ok(manifest) = Manifest::parse(&manifest) else { return true };
    let Some(config) = read(manifest.config.digest) else { return false };
    let config: Option<Config> = serde_json::from_slice(&config).ok();
    config.is_none_or(|config| !config.runtime.labels.contains_key(label::VERSION))
}
