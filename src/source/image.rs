//! A base image in a local OCI layout.

use anyhow::{Context, Result};

use crate::diagnostic::Diagnostic;
use crate::oci::{Image, Layout, LayoutReference};
use crate::spec::{Location, Text};
use crate::store::{Blob, Output, Store};
use crate::target::Target;

#[derive(Clone)]
pub struct BaseImage {
    pub image: Image,
    layout: Layout,
}

impl BaseImage {
    pub fn open(written: &Text, target: Option<&Target>) -> Result<Self> {
        let open = || {
            let LayoutReference { folder, tag } = written.parse()?;
            let (Location::Disk(folder) | Location::Catalogue(folder)) = written.locate(folder);
            let layout = Layout::at(&folder);
            anyhow::Ok(Self { image: layout.image(tag.as_deref(), target)?, layout })
        };
        open().map_err(|error| match error.downcast::<Diagnostic>() {
            Ok(diagnostic) => diagnostic.at(&written.place()).into(),
            Err(error) => error.context(written.error("cannot read the base image")),
        })
    }

    /// Brings the image's layers into the store as they are, so that an image on top shares them.
    pub fn import(&self, store: &Store) -> Result<Output> {
        let layers = self.image.manifest.layers.iter().zip(&self.image.config.rootfs.diff_ids);
        let mut blobs = Vec::new();
        for (descriptor, &diff_id) in layers {
            let path = self.layout.blob_path(descriptor.digest);
            (store.add_blob(descriptor, || Ok(fs_err::File::open(&path)?)))
                .with_context(|| format!("cannot take in `{}`", path.display()))?;
            let blob = Blob { descriptor: descriptor.as_oci_layer(), diff_id };
            store.layer(&blob)?;
            blobs.push(blob);
        }
        Ok(Output { blobs, is_whole: true })
    }
}
