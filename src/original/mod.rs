//! An image that is to be compared: with another, or with a build of the recipes that it carries.

mod rebuild;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::check::{Depth, Subject};
use crate::diagnostic::Diagnostic;
use crate::engine::Engine;
use crate::medium::{Artifact, Medium, Want};
use crate::oci::{Image, Reference};
use crate::sif;
use crate::target::Target;

pub struct Original {
    pub files: Subject,
    /// Another tool's SIF has none.
    pub image: Option<Image>,
    /// As it is stored or sent.
    pub size: u64,
    sif: Option<PathBuf>,
}

impl Original {
    pub fn of_file(path: &Path) -> Result<Self> {
        let (files, mut file) = (Subject::at(path, Depth::Glance)?, fs_err::File::open(path)?);
        ensure!(!files.is_on_host, Diagnostic::bad_input("it is no image"));
        let image = sif::describe(&mut file).ok().and_then(|it| it.image);
        Ok(Self { files, image, size: file.metadata()?.len(), sif: Some(path.into()) })
    }

    pub fn fetch(
        engine: &Engine<'_>,
        reference: &Reference,
        target: Option<&Target>,
    ) -> Result<Self> {
        let medium = Medium::open(&engine.fetcher, reference, None)?;
        match medium.choose(&Want::exactly(target))?.1 {
            Artifact::Sif { layer, .. } => Self::of_file(&medium.path_of(&layer)?),
            Artifact::Image(image) => {
                medium.import(&image.blobs())?;
                Ok(Self {
                    files: Subject::of_image(engine.store, &image, Depth::Glance)?,
                    size: image.manifest.layers.iter().map(|it| it.size).sum(),
                    image: Some(*image),
                    sif: None,
                })
            }
        }
    }
}
