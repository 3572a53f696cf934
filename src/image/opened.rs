//! An image of any kind, opened so that its config and its files can be read.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::choose_variant::Selector;
use super::{Artifact, Files, Location, ScanMode, Source};
use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
use crate::format::oci::Image;
use crate::format::sif;
use crate::net::fetch::Fetcher;

pub struct Opened {
    pub files: Files,
    /// The manifest and the config. Another tool's SIF has none.
    pub image: Option<Image>,
    /// The compressed size, as the image is stored or sent.
    pub size: u64,
    /// The image's path, if it is one file.
    pub sif: Option<PathBuf>,
}

impl Opened {
    /// An image that is not a file is fetched into the store.
    pub fn open(
        fetcher: &Fetcher<'_>,
        location: &Location,
        target: Option<&Target>,
    ) -> Result<Self> {
        let reference = match location {
            Location::File(path) => return Self::from_file(path),
            Location::Reference(reference) => reference,
        };
        let source = Source::open(fetcher, reference, None)?;
        let (_, artifact) = source.select(&Selector::exactly(target))?;
        match artifact {
            Artifact::Sif { blob, .. } => Self::from_file(&source.path_of(&blob)?),
            Artifact::Image(image) => {
                source.import(&image.blobs())?;
                Ok(Self {
                    files: Files::from_image(fetcher.store, &image, ScanMode::Lazy)?,
                    size: image.manifest.layers.iter().map(|blob| blob.size).sum(),
                    image: Some(*image),
                    sif: None,
                })
            }
        }
    }

    fn from_file(path: &Path) -> Result<Self> {
        let files = Files::open(path, ScanMode::Lazy)?;
        ensure!(!files.is_on_host, Diagnostic::bad_input("it is no image"));
        let image = describe_sif(path).ok().and_then(|description| description.image);
        Ok(Self { files, image, size: fs_err::metadata(path)?.len(), sif: Some(path.into()) })
    }
}

/// Reads what a SIF says of itself, and none of its files.
pub fn describe_sif(path: &Path) -> Result<sif::Description> {
    sif::describe(&mut fs_err::File::open(path)?)
        .with_context(|| format!("cannot read `{}`", path.display()))
}
