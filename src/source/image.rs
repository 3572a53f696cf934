//! A base image, from wherever its reference points.

use anyhow::Result;

use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::fetch::Fetcher;
use crate::medium::{Medium, Want};
use crate::oci::{Image, Reference};
use crate::spec::Text;
use crate::store::Output;
use crate::target::Target;

#[derive(Clone)]
pub struct BaseImage {
    pub image: Image,
    /// What the reference points at, which may be an index of variants. This is what is locked.
    pub root: Digest,
    reference: Reference,
}

/// What a lock says of a base image.
#[derive(Clone, Copy)]
pub enum Pin {
    None,
    /// A registry's tag stays at this digest. Local files count as they are now.
    Locked(Digest),
    /// A bundle has put this image into the store.
    Stored(Digest),
}

impl BaseImage {
    pub fn open(
        fetcher: &Fetcher<'_>,
        written: &Text,
        target: Option<&Target>,
        pin: Pin,
    ) -> Result<Self> {
        let open = || {
            let mut reference = written.parse()?;
            if let Reference::Local { path, .. } = &mut reference {
                *path = written.locate(&path).path().into();
            }
            let medium = match pin {
                Pin::None => Medium::open(fetcher, &reference, None)?,
                Pin::Locked(root) => Medium::open(fetcher, &reference, Some(root))?,
                Pin::Stored(root) => Medium::in_store(fetcher.store, root),
            };
            let image = medium.choose(&Want::exactly(target))?.1.into_image()?;
            anyhow::Ok(Self { image, root: medium.root, reference })
        };
        open().map_err(|mut error| {
            if let Some(diagnostic) = error.downcast_mut::<Diagnostic>() {
                diagnostic.place = Some(written.place().into());
            }
            error.context("cannot use the base image")
        })
    }

    /// Its layers as they are, so that an image on top shares them.
    pub fn output(&self) -> Output {
        Output { blobs: self.image.blobs(), is_whole: true, ..Output::default() }
    }

    /// Brings its layers into the store.
    pub fn import(&self, fetcher: &Fetcher<'_>) -> Result<Output> {
        let output = self.output();
        if !fetcher.store.has_output(&output) {
            Medium::open(fetcher, &self.reference, Some(self.root))?.import(&output.blobs)?;
        }
        Ok(output)
    }
}
