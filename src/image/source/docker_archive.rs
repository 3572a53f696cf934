//! Reads what `docker save` writes, as if it were an OCI layout.

use std::io::{BufRead, BufReader};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::folder_or_tar::FolderOrTar;
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::format::compression;
use crate::format::oci::{BlobRef, MediaType, Name, layout, manifest, to_json};
use crate::storage::store::Store;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// Puts a manifest for the image into the store, and returns its digest. The archive's blobs get the
/// names that they would have in a layout.
pub fn describe(store: &Store, files: &mut FolderOrTar, tag: Option<&str>) -> Result<Digest> {
    let mut images: Vec<SavedImage> = serde_json::from_slice(&files.read_json("manifest.json")?)
        .context("bad `manifest.json`")?;
    let tags = quoted_list(images.iter().flat_map(|image| image.repo_tags.iter().flatten()));
    if let Some(wanted) = tag.map(str::parse::<Name>).transpose()? {
        let is_wanted = |tag: &String| {
            tag.parse::<Name>().is_ok_and(|name| name.to_string() == wanted.to_string())
        };
        images.retain(|image| image.repo_tags.iter().flatten().any(is_wanted));
    }
    let [image] = &images[..] else {
        bail!(
            Diagnostic::bad_input(format!("{} images of the archive match", images.len()))
                .hint(format!("add `:NAME:TAG` to the reference, from {tags}"))
        );
    };

    let config = files.read_json(&image.config)?;
    store.add_bytes(&config)?;
    let mut blobs = Vec::new();
    for name in &image.layers {
        let mut blob = BufReader::new(files.open(name)?);
        let media_type = match blob.fill_buf()? {
            start if start.starts_with(compression::GZIP) => MediaType::ImageLayerGzip,
            start if start.starts_with(compression::ZSTD) => MediaType::ImageLayerZstd,
            _ => MediaType::ImageLayer,
        };
        let (digest, size) = Digest::from_reader(blob)?;
        files.alias(name, &layout::blob(digest));
        blobs.push(BlobRef::new(media_type, digest, size).to_descriptor());
    }
    let config = BlobRef::from_content(MediaType::ImageConfig, &config);
    store.add_bytes(&to_json(&manifest::new(&config, blobs))?)
}
