//! An image that is to be compared: with another, or with a build of the recipes that it carries.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
use crate::format::oci::{Image, Reference};
use crate::format::sif;
use crate::image::Source;
use crate::image::source::{Artifact, Selector};
use crate::image::{Depth, Files};
use crate::ops::Context;

pub struct Opened {
    pub files: Files,
    /// Another tool's SIF has none.
    pub image: Option<Image>,
    /// As it is stored or sent.
    pub size: u64,
    pub sif: Option<PathBuf>,
}

impl Opened {
    pub fn of_file(path: &Path) -> Result<Self> {
        let files = Files::at(path, Depth::Glance)?;
        let mut file = fs_err::File::open(path)?;
        ensure!(!files.is_on_host, Diagnostic::bad_input("it is no image"));
        let image = sif::describe(&mut file).ok().and_then(|it| it.image);
        Ok(Self { files, image, size: file.metadata()?.len(), sif: Some(path.into()) })
    }

    pub fn fetch(
        context: &Context<'_>,
        reference: &Reference,
        target: Option<&Target>,
    ) -> Result<Self> {
        let medium = Source::open(&context.fetcher, reference, None)?;
        match medium.choose(&Selector::exactly(target))?.1 {
            Artifact::Sif { layer, .. } => Self::of_file(&medium.path_of(&layer)?),
            Artifact::Image(image) => {
                medium.import(&image.blobs())?;
                Ok(Self {
                    files: Files::of_image(context.store, &image, Depth::Glance)?,
                    size: image.manifest.layers.iter().map(|it| it.size).sum(),
                    image: Some(*image),
                    sif: None,
                })
            }
        }
    }
}
