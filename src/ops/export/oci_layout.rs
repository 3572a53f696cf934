//! Writes an image from the store to a folder, as an OCI layout.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use crate::base::digest::Digest;
use crate::format::oci::{Image, layout};
use crate::storage::store::Store;
use crate::system::atomic_file;
use crate::system::host;

/// Makes `folder` a layout that holds `image` alone. The old image stays valid until the index is replaced.
pub fn write_layout(store: &Store, image: &Image, folder: &Path) -> Result<()> {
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
