//! One variant that is ready to be sent: its manifest, its blobs and its bill of materials.

use std::path::Path;

use anyhow::Result;

use crate::base::event::Event;
use crate::base::target::Target;
use crate::format::oci::{
    BlobRef, EMPTY_JSON, History, Image, MediaType, label, manifest, media_type, to_json,
};
use crate::format::sbom;
use crate::image::file_content::ensure_as_recorded;
use crate::image::{Source, describe_sif};
use crate::net::registry::Upload;
use crate::ops::Context;
use crate::ops::export::ensure_as_written;
use crate::recipe::plan;

pub struct PushItem {
    pub target: Option<Target>,
    pub manifest: BlobRef,
    pub manifest_json: Vec<u8>,
    pub blobs: Vec<Upload>,
    pub sbom: Option<Vec<u8>>,
}

impl PushItem {
    pub fn from_image(context: &Context<'_>, source: &Source<'_>, image: &Image) -> Result<Self> {
        if image.config.runtime.labels.contains_key(label::RESUMED) {
            let warning = "this image comes from `--resume`, and cannot be reproduced";
            context.observer.notify(Event::Warning(warning));
        }
        let config = context.store.blob_path(context.store.add_bytes(&image.config_json)?);
        let mut blobs = vec![Upload::new(&image.manifest.config, config)];
        for blob in &image.manifest.layers {
            blobs.push(Upload::new(blob, source.path_of(blob)?));
        }
        Ok(Self {
            target: image.target(),
            manifest: image.manifest_ref(),
            manifest_json: image.manifest_json.clone(),
            blobs,
            sbom: read_sbom(context, source, image)?,
        })
    }

    /// The SIF itself, in the form in which Apptainer pushes one.
    pub fn from_sif(context: &Context<'_>, path: &Path) -> Result<Self> {
        let description = describe_sif(path)?;
        let (digest, size) = context.store.hash_file(path)?;
        ensure_as_recorded(path, digest, context.observer)?;
        if let Some(image) = &description.image {
            ensure_as_written(context.store, image, path, digest)?;
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let sif = BlobRef::new(media_type::SIF, digest, size);
        let config = BlobRef::from_content(media_type::SIF_CONFIG, EMPTY_JSON);
        let mut manifest =
            manifest::new(&config, [sif.to_annotated_descriptor(label::TITLE, &name)]);
        let target = description.image.as_ref().and_then(Image::target);
        if let Some(target) = &target {
            manifest.set_annotations(Some([(label::TARGET.into(), target.to_string())].into()));
        }

        let config_path = context.store.blob_path(context.store.add_bytes(EMPTY_JSON)?);
        let blobs = vec![Upload::new(&config, config_path), Upload::new(&sif, path.into())];
        let manifest_json = to_json(&manifest)?;
        let manifest = BlobRef::from_content(MediaType::ImageManifest, &manifest_json);
        Ok(Self { target, manifest, manifest_json, blobs, sbom: description.sbom })
    }
}

/// Our own images have their bill of materials in their last blob, which is small.
fn read_sbom(context: &Context<'_>, source: &Source<'_>, image: &Image) -> Result<Option<Vec<u8>>> {
    let last = image.config.history.last();
    let is_ours = last.is_some_and(|last| {
        last.created_by.strip_prefix(History::STEP_PREFIX) == Some(plan::label::FINISH)
    });
    let Some(blob) = image.blobs().pop().filter(|_| is_ours) else { return Ok(None) };
    let blobs = [blob];
    source.import(&blobs)?;
    context.store.stack(&blobs)?.read(sbom::PATH)
}
