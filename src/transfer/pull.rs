//! From any image to a file that a cluster runs.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::export::{Form, write_file};
use crate::atomic::{self, Draft};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::engine::Engine;
use crate::event::activity;
use crate::medium::{Artifact, Medium, Want};
use crate::oci::Reference;
use crate::signature::PublicKey;
use crate::target::Target;

#[derive(Serialize)]
pub struct Pulled {
    pub path: String,
    /// The file's.
    pub digest: Digest,
    pub size: u64,
    pub manifest: Digest,
    pub target: Option<Target>,
}

/// `path` is asked where the file for the chosen target goes.
pub fn pull(
    engine: &Engine<'_>,
    reference: &Reference,
    want: &Want<'_>,
    key: Option<&PublicKey>,
    form: Form,
    path: impl FnOnce(Option<&Target>) -> PathBuf,
) -> Result<Pulled> {
    let medium = Medium::open(&engine.fetcher, reference, None)?;
    let (manifest, artifact) = medium.choose(want)?;
    if let Some(key) = key {
        require_signature(&medium, manifest, key)?;
    }
    let target = artifact.target();
    let path = path(target.as_ref());
    check_replaceable(&path)?;

    let digest = match artifact {
        Artifact::Image(image) => {
            activity(engine.observer, "fetch the layers", || medium.import(&image.blobs()))?;
            write_file(engine.store, engine.observer, &image, form, &path)?
        }
        Artifact::Sif { .. } if form != Form::Sif => {
            bail!(
                Diagnostic::bad_input("it is a SIF already")
                    .hint("pull the `docker://` image for another format")
            )
        }
        Artifact::Sif { layer, .. } => {
            medium.fetch(std::slice::from_ref(&layer), |_| Ok(()))?;
            // A copy, because `apptainer sign` writes to a SIF in place.
            let draft = Draft::beside(&path, atomic::EXECUTABLE)?;
            io::copy(
                &mut fs_err::File::open(engine.store.blob_path(layer.digest))?.file(),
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
fn require_signature(medium: &Medium<'_>, manifest: Digest, key: &PublicKey) -> Result<()> {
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

/// A newer image replaces an older one, and nothing else.
fn check_replaceable(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    let is_read = path.is_file()
        && std::fs::File::open(path).and_then(|it| it.take(64).read_to_end(&mut start)).is_ok();
    let is_image = start.is_empty()
        || start.starts_with(b"hsqs")
        || bstr::ByteSlice::contains_str(&start[..], "SIF_MAGIC");
    ensure!(
        !path.exists() || is_read && is_image,
        Diagnostic::bad_input(format!("`{}` is in the way, and is not an image", path.display()))
            .hint("name another file with `-o`")
    );
    Ok(())
}
