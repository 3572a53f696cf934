//! One variant that is ready to be sent: its manifest, its blobs and its bill of materials.

use std::path::Path;

use anyhow::Result;

use crate::base::digest::Digest;
use crate::base::event::Event;
use crate::base::target::Target;
use crate::format::oci::{
    Descriptor, EMPTY_JSON, History, Image, MANIFEST_TYPE, Manifest, SIF_CONFIG_TYPE,
    SIF_LAYER_TYPES, label,
};
use crate::format::sbom;
use crate::image::{Source, describe_sif};
use crate::net::registry::Upload;
use crate::ops::Context;
use crate::recipe::plan;

pub struct PushItem {
    pub target: Option<Target>,
    pub manifest: Descriptor,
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
            manifest: image.descriptor(),
            manifest_json: image.manifest_json.clone(),
            blobs,
            sbom: read_sbom(context, source, image)?,
        })
    }

    /// The SIF itself, in the form in which Apptainer pushes one.
    pub fn from_sif(context: &Context<'_>, path: &Path) -> Result<Self> {
        let description = describe_sif(path)?;
        let (digest, size) = Digest::from_reader(fs_err::File::open(path)?)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let annotations = [(label::TITLE.into(), name.into())].into();
        let blob = Descriptor { annotations, ..Descriptor::new(SIF_LAYER_TYPES[0], digest, size) };
        let mut manifest = Manifest::new(Descriptor::of(SIF_CONFIG_TYPE, EMPTY_JSON), vec![blob]);
        let target = description.image.as_ref().and_then(Image::target);
        if let Some(target) = &target {
            manifest.annotations.insert(label::TARGET.into(), target.to_string());
        }

        let config = context.store.blob_path(context.store.add_bytes(EMPTY_JSON)?);
        let config = Upload::new(&manifest.config, config);
        let blobs = vec![config, Upload { digest, size, path: path.into() }];
        let manifest_json = serde_json::to_vec(&manifest)?;
        let manifest = Descriptor::of(MANIFEST_TYPE, &manifest_json);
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
