//! From any image to a file that a cluster runs.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde::Serialize;

use super::export::{Form, write_file};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::activity;
use crate::base::target::Target;
use crate::format::oci::Reference;
use crate::format::sif;
use crate::format::signature::PublicKey;
use crate::image::Source;
use crate::image::source::{Artifact, Selector};
use crate::ops::Context;
use crate::system::atomic_file::{self, AtomicFile};

#[derive(Serialize)]
pub struct Pulled {
    pub path: String,
    /// The file's.
    pub digest: Digest,
    pub size: u64,
    pub manifest: Digest,
    pub target: Option<Target>,
}

pub struct Destination {
    pub path: PathBuf,
    /// Whether the user named this very file.
    pub is_named: bool,
}

/// `destination` is asked where the file for the chosen target goes.
pub fn pull(
    context: &Context<'_>,
    reference: &Reference,
    want: &Selector<'_>,
    key: Option<&PublicKey>,
    form: Form,
    destination: impl FnOnce(Option<&Target>) -> Destination,
) -> Result<Pulled> {
    let medium = Source::open(&context.fetcher, reference, None)?;
    let (manifest, artifact) = medium.choose(want)?;
    if let Some(key) = key {
        require_signature(&medium, manifest, key)?;
    }
    let target = artifact.target();
    let Destination { path, is_named } = destination(target.as_ref());
    check_replaceable(&path, is_named)?;
    // A folder that cannot be written to should be found out before the download.
    drop(AtomicFile::beside(&path, atomic_file::WRITABLE)?);

    let digest = match artifact {
        Artifact::Image(image) => {
            activity(context.observer, "fetch the layers", || medium.import(&image.blobs()))?;
            write_file(context, &image, form, &path, || Ok(()))?
        }
        Artifact::Sif { .. } if form != Form::Sif => {
            bail!(
                Diagnostic::bad_input("it is a SIF already")
                    .hint("pull the `docker://` image for another format")
            )
        }
        Artifact::Sif { layer, .. } => {
            medium.fetch(&layer)?;
            // A copy, because `apptainer sign` writes to a SIF in place.
            let draft = AtomicFile::beside(&path, atomic_file::EXECUTABLE)?;
            io::copy(
                &mut fs_err::File::open(context.store.blob_path(layer.digest))?.file(),
                &mut draft.file(),
            )
            .with_context(|| format!("cannot write `{}`", path.display()))?;
            draft.commit(&path)?;
            layer.digest
        }
    };
    Ok(Pulled {
        size: fs_err::metadata(&path)?.len(),
        path: path.display().to_string(),
        digest,
        manifest,
        target,
    })
}

/// A signature of the index covers every manifest in it.
fn require_signature(medium: &Source<'_>, manifest: Digest, key: &PublicKey) -> Result<()> {
    let repository = medium.repository().with_context(|| {
        Diagnostic::bad_input("only an image in a registry has signatures")
            .hint("leave `--key` out")
    })?;
    ensure!(
        repository.is_signed(manifest, key)?
            || medium.root != manifest && repository.is_signed(medium.root, key)?,
        Diagnostic::failure(format!("`{}` is not signed by this key", repository.name))
            .hint("ask its publisher for the right key, or to push it with `--key`")
    );
    Ok(())
}

/// A newer image replaces an older one, and nothing else. Another tool's SIF may be hand-made.
fn check_replaceable(path: &Path, is_named: bool) -> Result<()> {
    let refusal = |what: &str, remedy| {
        Diagnostic::bad_input(format!("`{}` is in the way, and is {what}", path.display()))
            .hint(remedy)
    };
    let mut start = Vec::new();
    let is_read = path.is_file()
        && std::fs::File::open(path).and_then(|it| it.take(64).read_to_end(&mut start)).is_ok();
    let is_image = start.is_empty() || start.starts_with(b"hsqs") || sif::is_sif(&start);
    ensure!(
        !path.exists() || is_read && is_image,
        refusal("not an image", "name another file with `-o`")
    );
    if !is_named && sif::is_sif(&start) {
        let is_foreign =
            sif::describe(&mut fs_err::File::open(path)?).is_ok_and(|it| it.image.is_none());
        ensure!(!is_foreign, refusal("another tool's SIF", "to replace it, name it with `-o`"));
    }
    Ok(())
}
