//! A base image, from wherever its reference points.

use anyhow::Result;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::format::oci::{Image, Reference};
use crate::image::Source;
use crate::image::choose_variant::Selector;
use crate::net::fetch::Fetcher;
use crate::recipe::spec::Text;
use crate::storage::store::Output;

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
            let source = match pin {
                Pin::None => Source::open_from_recipe(fetcher, &reference, None)?,
                Pin::Locked(root) => Source::open_from_recipe(fetcher, &reference, Some(root))?,
                Pin::Stored(root) => Source::in_store(fetcher.store, root),
            };
            let image = source.select_image(&Selector::exactly(target))?;
            anyhow::Ok(Self { image, root: source.root, reference })
        };
        open().map_err(|mut error| {
            if let Some(diagnostic) = error.downcast_mut::<Diagnostic>() {
                diagnostic.place = Some(written.place().into());
            }
            error.context("cannot use the base image")
        })
    }

    /// The image's blobs as they are, so that an image on top shares them.
    pub fn output(&self) -> Output {
        Output { blobs: self.image.blobs(), is_complete_image: true, ..Output::default() }
    }

    /// Brings the image's blobs into the store.
    pub fn import(&self, fetcher: &Fetcher<'_>) -> Result<Output> {
        let output = self.output();
        if !fetcher.store.has_output(&output) {
            Source::open_from_recipe(fetcher, &self.reference, Some(self.root))?
                .import(&output.blobs)?;
        }
        Ok(output)
    }
}
