//! Reads images from wherever a reference points: a registry, a layout or an archive.

mod docker_archive;
mod folder_or_tar;
mod index;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::parallel::try_for_each_index;
use crate::base::target::Target;
use crate::format::oci::{
    Blob, BlobRef, Config, Image, LocalFormat, Manifest, Reference, layout, media_type,
};
use crate::net::fetch::Fetcher;
use crate::net::registry::{Access, Repository};
use crate::storage::store::Store;
use folder_or_tar::FolderOrTar;

/// An image, or an index of images, and the place that has their blobs.
pub struct Source<'a> {
    store: &'a Store,
    backend: Backend<'a>,
    /// What the reference points at: a manifest or an index.
    pub root: Digest,
}

enum Backend<'a> {
    Registry(Repository<'a>),
    FolderOrTar(FolderOrTar),
    /// The store has every blob already.
    Store,
}

pub enum Artifact {
    Image(Box<Image>),
    /// A SIF as it is, which `oras://` moves.
    Sif {
        blob: BlobRef,
        target: Option<Target>,
    },
}

impl Artifact {
    pub fn target(&self) -> Option<Target> {
        match self {
            Self::Image(image) => image.target(),
            Self::Sif { target, .. } => target.clone(),
        }
    }

    pub fn into_image(self) -> Result<Image> {
        match self {
            Self::Image(image) => Ok(*image),
            Self::Sif { .. } => bail!(
                Diagnostic::bad_input("it is a SIF, and an OCI image is needed here")
                    .hint("name the image that was pushed with `docker://`")
            ),
        }
    }
}

impl<'a> Source<'a> {
    /// Opens an image that the command line names.
    pub fn open(
        fetcher: &'a Fetcher<'a>,
        reference: &Reference,
        pinned: Option<Digest>,
    ) -> Result<Self> {
        if let Reference::Docker(name) | Reference::Oras(name) = reference {
            fetcher.set_named_registry(name);
        }
        Self::open_from_recipe(fetcher, reference, pinned)
    }

    /// With a `pinned` digest, a registry is asked only for what the store lacks.
    pub fn open_from_recipe(
        fetcher: &'a Fetcher<'a>,
        reference: &Reference,
        pinned: Option<Digest>,
    ) -> Result<Self> {
        let store = fetcher.store;
        let (backend, root) = match reference {
            Reference::Docker(name) | Reference::Oras(name) => {
                let repository = Repository::new(fetcher, name, Access::Pull);
                let root = match name.digest.or(pinned) {
                    Some(digest) => digest,
                    None => current_digest(store, &repository)?,
                };
                (Backend::Registry(repository), root)
            }
            Reference::Local { form: LocalFormat::DockerArchive, path, tag } => {
                let mut files = FolderOrTar::archive(store, path)?;
                let root = docker_archive::describe(store, &mut files, tag.as_deref())?;
                (Backend::FolderOrTar(files), root)
            }
            Reference::Local { form, path, tag } => {
                let files = if *form == LocalFormat::Layout {
                    FolderOrTar::folder(path)
                } else {
                    FolderOrTar::archive(store, path)?
                };
                ensure!(
                    files.has(layout::MARKER),
                    Diagnostic::bad_input(format!("`{}` is not an OCI layout", path.display()))
                        .hint("a layout has `oci-layout`, `index.json` and `blobs/` in it")
                );
                let root =
                    index::find_tag(store, &files.read_json(layout::INDEX)?, tag.as_deref())?;
                (Backend::FolderOrTar(files), root)
            }
        };
        Ok(Self { store, backend, root })
    }

    pub fn in_store(store: &'a Store, root: Digest) -> Self {
        Self { store, backend: Backend::Store, root }
    }

    pub fn repository(&self) -> Option<&Repository<'a>> {
        match &self.backend {
            Backend::Registry(repository) => Some(repository),
            _ => None,
        }
    }

    /// Reads a manifest, an index or a config, and keeps it in the store.
    fn read_json(&self, digest: Digest, is_manifest: bool) -> Result<Vec<u8>> {
        if let Some(json) = self.store.read_small_blob(digest) {
            return Ok(json);
        }
        let json = match &self.backend {
            Backend::Registry(repository) if is_manifest => {
                repository.manifest(&digest.to_string())?
            }
            Backend::Registry(repository) => Some(repository.read_blob(digest)?),
            Backend::FolderOrTar(files) => Some(files.read_json(&layout::blob(digest))?),
            Backend::Store => None,
        };
        let json = json.with_context(|| format!("the manifest {digest} is not there"))?;
        ensure!(
            Digest::from_content(&json) == digest,
            "the blob {digest} does not match its digest"
        );
        self.store.add_bytes(&json)?;
        Ok(json)
    }

    pub fn artifact(&self, digest: Digest) -> Result<Artifact> {
        let json = self.read_json(digest, true)?;
        let manifest = Manifest::parse(&json)?;
        if let [blob] = &manifest.layers[..]
            && media_type::is_sif(&blob.media_type)
        {
            let target = manifest.target.as_ref().and_then(|target| target.parse().ok());
            return Ok(Artifact::Sif { blob: blob.clone(), target });
        }
        let image = Image::parse(json, self.read_json(manifest.config.digest, false)?)?;
        let Config { architecture, os, .. } = &image.config;
        ensure!(
            image.config.is_for_our_platform(),
            Diagnostic::bad_input(format!("the image is for {os}/{architecture}"))
                .hint("imgbuild works with linux/amd64")
        );
        Ok(Artifact::Image(image.into()))
    }

    /// Brings a blob into the store.
    pub fn fetch(&self, blob: &BlobRef) -> Result<()> {
        match &self.backend {
            Backend::Registry(repository) => repository.fetch(blob),
            Backend::FolderOrTar(files) => {
                let name = layout::blob(blob.digest);
                self.store
                    .add_blob(blob, || files.open(&name))
                    .with_context(|| format!("cannot read `{}`", files.describe(&name)))
            }
            Backend::Store => {
                ensure!(
                    self.store.has_blob(blob.digest, blob.size),
                    Diagnostic::failure(format!(
                        "`{}` is missing or damaged",
                        self.store.blob_path(blob.digest).display()
                    ))
                    .hint("make or pull the image again")
                );
                Ok(())
            }
        }
    }

    /// Brings blobs into the store as they are, and indexes them so that their files can be read.
    pub fn import(&self, blobs: &[Blob]) -> Result<()> {
        if let Backend::Registry(repository) = &self.backend {
            return repository.fetch_and_index(blobs);
        }
        try_for_each_index(blobs.len(), rayon::current_num_threads(), |number| {
            self.fetch(&blobs[number].descriptor)?;
            self.store.open_blob(&blobs[number]).map(drop)
        })
    }

    /// A file that is known to hold a blob. A layout's blob is not copied into the store for that.
    pub fn path_of(&self, blob: &BlobRef) -> Result<PathBuf> {
        if let Backend::FolderOrTar(files) = &self.backend
            && let Some(path) = files.path(&layout::blob(blob.digest))
            && !self.store.has_blob(blob.digest, blob.size)
        {
            ensure!(
                self.store.is_copy_of(blob, &path)?,
                Diagnostic::failure(format!("`{}` is damaged or cut short", path.display()))
                    .hint("make the image again, or copy the layout again")
            );
            return Ok(path);
        }
        self.fetch(blob)?;
        Ok(self.store.blob_path(blob.digest))
    }
}

fn current_digest(store: &Store, repository: &Repository<'_>) -> Result<Digest> {
    let name = &repository.name;
    let json = repository.manifest(name.tag_or_latest())?.with_context(|| {
        Diagnostic::failure(format!("the registry has no `{name}`"))
            .hint("check the repository's name and the tag")
    })?;
    store.add_bytes(&json)
}
