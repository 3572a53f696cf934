//! An image in the form that a runtime takes, opened just far enough to start it.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::oci::{Form, Image, Index, Manifest, Reference, layout};
use crate::image::Source;
use crate::image::source::Selector;
use crate::image::{Depth, Files};
use crate::ops::Context;
use crate::ops::check::{self, Destination, Report};
use crate::storage::store::Store;

pub struct Runnable {
    /// Absolute.
    pub path: PathBuf,
    /// The same for every copy. For a layout it is what Podman calls the image's id.
    pub identity: Digest,
    pub files: Files,
    /// A layout's, with the store that has its layers.
    stored: Option<(Image, Store)>,
}

impl Runnable {
    /// A SIF or a squashfs. It needs no store, which a compute node may lack.
    pub fn of_file(path: &Path) -> Result<Self> {
        let open = || {
            let files = Files::at(path, Depth::Glance)?;
            ensure!(!files.is_on_host, Diagnostic::bad_input("it is no image"));
            // A SIF's header has its id, and a squashfs's has the sizes of all its tables.
            let (identity, _) = Digest::of_reader(fs_err::File::open(path)?.take(4096))?;
            Ok(Self { path: std::path::absolute(path)?, identity, files, stored: None })
        };
        open().with_context(|| format!("cannot run `{}`", path.display()))
    }

    /// A layout whose layers are in the store. Ranks write nothing there.
    pub fn of_stored_layout(store: &Path, path: &Path) -> Result<Self> {
        let [entry] = &Index::entries_of(Some(&fs_err::read(path.join(layout::INDEX))?))?[..]
        else {
            bail!("it holds several images")
        };
        let manifest = fs_err::read(path.join(layout::blob(entry.digest)))?;
        let config =
            fs_err::read(path.join(layout::blob(Manifest::parse(&manifest)?.config.digest)))?;
        Self::of_image(Image::parse(manifest, config)?, store, path)
    }

    /// Any layout. Its layers go into the store.
    pub fn import(context: &Context<'_>, path: &Path) -> Result<Self> {
        let reference = Reference::Local { form: Form::Layout, path: path.into(), tag: None };
        let medium = Source::open(&context.fetcher, &reference, None)?;
        let image = medium.choose(&Selector::exactly(None))?.1.into_image()?;
        medium.import(&image.blobs())?;
        Self::of_image(image, &context.config.store, path)
    }

    fn of_image(image: Image, store: &Path, path: &Path) -> Result<Self> {
        let store = Store::for_reading(store);
        Ok(Self {
            path: std::path::absolute(path)?,
            identity: image.manifest.config.digest,
            files: Files::of_image(&store, &image, Depth::Glance)?,
            stored: Some((image, store)),
        })
    }

    /// This reads every file.
    pub fn check(&self, on: Destination<'_>) -> Result<Report> {
        match &self.stored {
            Some((image, store)) => check::judge(&Files::of_image(store, image, Depth::Whole)?, on),
            None => check::path(&self.path, on),
        }
    }

    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    /// Its name in podman-hpc's storage.
    pub fn tag(&self) -> String {
        format!("localhost/imgbuild:{}", self.identity.short())
    }
}
