//! Takes a bundle's blobs into the store, each checked by hash, and its project into the scratch space.

use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};

use super::{BuildDefaults, BundleManifest, CHECKSUM_NAME, FORMAT_VERSION};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Event, with_activity};
use crate::format::oci::{BlobRef, MAX_JSON_SIZE};
use crate::ops::Context;
use crate::storage::scratch::{self, WorkFolder};
use crate::system::atomic_file;
use crate::system::project::FoundSpec;

/// This release locked requirements as they were written, and ignored channels and `--no-binary`.
/// Its bundles are read by the same rules, so that their locks still fit.
const FIRST_RELEASE: &str = "0.1.0";

pub(in crate::ops) struct UnpackedBundle {
    pub found: FoundSpec,
    pub defaults: BuildDefaults,
    /// The folder that holds the project. It is removed when this is dropped.
    pub folder: WorkFolder,
}

pub(in crate::ops) fn unpack(context: &Context<'_>, path: &Path) -> Result<UnpackedBundle> {
    let unreadable =
        || Diagnostic::bad_input(format!("cannot read the bundle `{}`", path.display()));
    let folder = context.scratch()?.work_folder()?;
    let label = format!("read {}", path.display());
    let manifest =
        match with_activity(context.observer, &label, || extract(context, path, &folder.path)) {
            Ok(manifest) => manifest,
            Err(error) if error.is::<Diagnostic>() => return Err(error),
            Err(error) => return Err(error.context(unreadable().hint("copy it again"))),
        };
    if manifest.imgbuild != env!("CARGO_PKG_VERSION") {
        let warning = format!(
            "imgbuild {} made this bundle; for the same bytes, use the `imgbuild` inside it",
            manifest.imgbuild
        );
        context.observer.notify(Event::Warning(&warning));
    }
    let spec = scratch::confined_path(&folder.path.join("project"), &manifest.spec);
    let mut found = FoundSpec::from_bundle(&spec, &folder.path).with_context(unreadable)?;
    if manifest.imgbuild == FIRST_RELEASE {
        found.is_v0_1_bundle = true;
        atomic_file::write(&folder.path.join("project/layers/gpu-packages.toml"), b"")?;
    }
    Ok(UnpackedBundle { found, defaults: manifest.defaults, folder })
}

fn extract(context: &Context<'_>, path: &Path, folder: &Path) -> Result<BundleManifest> {
    let mut archive = tar::Archive::new(fs_err::File::open(path)?);
    let mut entries = archive.entries_with_seek()?;
    let first = entries.next().context("it is empty")??;
    // Another version's manifest may have other fields, so the version is read first.
    let manifest: serde_json::Value = serde_json::from_reader(first.take(MAX_JSON_SIZE))?;
    let version = &manifest["version"];
    ensure!(
        *version == FORMAT_VERSION,
        Diagnostic::bad_input(format!(
            "the bundle has format version {version}, and this imgbuild reads {FORMAT_VERSION}"
        ))
        .hint("take the right imgbuild out of it: `tar -xf BUNDLE imgbuild`")
    );
    let mut blobs = 0;
    for entry in entries {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        if let Ok(digest) = name.strip_prefix("blobs") {
            let blob = BlobRef::new("", digest.to_string_lossy().parse()?, entry.size());
            context.store.add_blob(&blob, || Ok(entry))?;
            blobs += 1;
        } else if name.starts_with("project") || name.starts_with("sources") {
            entry.unpack_in(folder)?;
        } else if name == Path::new(CHECKSUM_NAME) {
            let start = fs_err::File::open(path)?.take(entry.raw_header_position());
            let (found, _) = Digest::from_reader(start)?;
            let mut stated = Vec::new();
            entry.take(MAX_JSON_SIZE).read_to_end(&mut stated)?;
            ensure!(stated == found.to_string().as_bytes(), "it is damaged");
        }
    }
    ensure!(manifest["blobs"] == blobs, "it is cut short");
    Ok(serde_json::from_value(manifest)?)
}
