//! Decides whether a file or a folder may be replaced by an image without the loss of anyone's work.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::oci::{Config, History, Manifest, index, layout};
use crate::format::sif;
use crate::format::tree::EPOCH;
use crate::image::outputs::Format;
use crate::recipe::plan::label::FINISH;
use crate::system::{atomic_file, host};

/// Where a squashfs has the time at which it was made.
const SQUASHFS_TIME: std::ops::Range<usize> = 8..12;

/// Fails unless `path` is missing, empty, or an image just as imgbuild wrote it.
pub fn ensure_replaceable(path: &Path, format: Format) -> Result<()> {
    let what = match format {
        _ if !path.exists() => None,
        Format::Oci => (!is_own_layout(path)?).then_some("holds what imgbuild did not put there"),
        Format::Sif | Format::Sqsh => what_file_holds(path)?,
    };
    let Some(what) = what else { return Ok(()) };
    bail!(
        Diagnostic::bad_input(format!("`{}` is in the way, and {what}", path.display()))
            .hint("move or delete it, or write elsewhere with `-o`")
    )
}

/// Returns `None` if nothing is lost with the file.
fn what_file_holds(path: &Path) -> Result<Option<&'static str>> {
    const NO_IMAGE: Option<&str> = Some("is not an image");
    if !path.is_file() {
        return Ok(NO_IMAGE);
    }
    let mut file = fs_err::File::open(path)?;
    let mut start = Vec::new();
    file.by_ref().take(64).read_to_end(&mut start)?;
    if start.starts_with(b"hsqs") {
        let is_ours = start.get(SQUASHFS_TIME) == Some(&EPOCH.to_le_bytes());
        return Ok((!is_ours).then_some("is another tool's squashfs"));
    }
    if !sif::is_sif(&start) {
        return Ok(NO_IMAGE.filter(|_| !start.is_empty()));
    }
    let length = file.metadata()?.len();
    Ok(match sif::describe(&mut file) {
        Err(_) => Some("is a SIF that cannot be read"),
        Ok(description) if description.image.is_none() => Some("is another tool's SIF"),
        // imgbuild writes the root file system last, and Apptainer appends what it adds.
        Ok(description) => description
            .squashfs
            .is_none_or(|(offset, size)| offset.saturating_add(size) < length)
            .then_some("has an overlay, a signature or other data added to it"),
    })
}

/// Whether `folder` is empty, or a layout of just one image that imgbuild built.
fn is_own_layout(folder: &Path) -> Result<bool> {
    // The listing must come before the test for the marker: another builder may be starting the same layout.
    let is_empty = !folder.is_file() && atomic_file::list_finished(folder)?.is_empty();
    if !folder.join(layout::MARKER).is_file() {
        return Ok(is_empty);
    }
    let path = folder.join(layout::INDEX);
    let json = host::read_if_present(&path)?;
    let images = index::parse_if_present(json.as_deref()).with_context(|| {
        Diagnostic::failure(format!("cannot read `{}`", path.display()))
            .hint("delete the layout, or choose another folder with `-o`")
    })?;
    let manifest = match &images[..] {
        [] => return Ok(true),
        [only] => index::digest(only)?,
        _ => return Ok(false),
    };
    // Nothing is lost with an image whose manifest or config is missing or damaged.
    let read = |digest| {
        let json = host::read_if_present(&folder.join(layout::blob(digest)))?;
        anyhow::Ok(json.filter(|json| Digest::from_content(json) == digest))
    };
    let Some(manifest) = read(manifest)? else { return Ok(true) };
    let Ok(manifest) = Manifest::parse(&manifest) else { return Ok(false) };
    let Some(config) = read(manifest.config.digest)? else { return Ok(true) };
    // A tool that changes an image keeps its labels, and adds to its history.
    Ok(serde_json::from_slice::<Config>(&config).is_ok_and(|config| {
        let last = config.history.last();
        last.is_some_and(|last| last.created_by.strip_prefix(History::STEP_PREFIX) == Some(FINISH))
    }))
}
