//! Writes an image from the store to where the user wants it.

use std::collections::BTreeSet;
use std::io::{self, BufWriter};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::atomic::{self, Draft};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::event::{Observer, activity};
use crate::oci::{Image, Layout};
use crate::store::{Blob, Store};
use crate::{host, sif};

/// Makes `folder` a layout that holds `image` alone. Until its index is replaced, it holds the old one.
pub fn write_layout(store: &Store, image: &Image, folder: &Path) -> Result<()> {
    let layout = Layout::at(folder);
    ensure!(
        layout.exists() || !folder.is_file() && host::list(folder)?.is_empty(),
        Diagnostic::bad_input(format!(
            "`{}` is in the way, and is not an OCI layout",
            folder.display()
        ))
        .hint("move it, or choose another folder with `-o`")
    );
    let (marker, version) = Layout::MARKER;
    atomic::write(&folder.join(marker), version.as_bytes())?;
    let mut wanted = BTreeSet::new();
    for json in [&image.config_json, &image.manifest_json] {
        wanted.insert(layout.blob_path(Digest::of(json)));
        atomic::write(&layout.blob_path(Digest::of(json)), json)?;
    }
    for layer in &image.manifest.layers {
        let path = layout.blob_path(layer.digest);
        if !path.metadata().is_ok_and(|file| file.len() == layer.size) {
            link_or_copy(&store.blob_path(layer.digest), &path)?;
        }
        wanted.insert(path);
    }
    atomic::sync_folder(&layout.blob_folder())?;
    atomic::write(&layout.index_path(), &Layout::index_for(image)?)?;

    let present =
        host::list(&layout.blob_folder())?.into_iter().map(|it| layout.blob_folder().join(it));
    Ok(present.filter(|path| !wanted.contains(path)).try_for_each(fs_err::remove_file)?)
}

/// Blobs are read-only and never change, so the store and a layout can share one file.
fn link_or_copy(blob: &Path, path: &Path) -> Result<()> {
    if std::fs::hard_link(blob, path).is_ok() {
        return Ok(());
    }
    let draft = Draft::new(atomic::folder_of(path), atomic::READ_ONLY)?;
    io::copy(&mut fs_err::File::open(blob)?.file(), &mut draft.file())
        .with_context(|| format!("cannot write `{}`", path.display()))?;
    draft.commit(path)
}

/// Writes `image` as a SIF, unless the file at `path` is that already. Returns the file's digest.
pub fn write_sif(
    store: &Store,
    observer: &dyn Observer,
    image: &Image,
    path: &Path,
) -> Result<Digest> {
    let place = std::path::absolute(path)?;
    let subject = ("sif", place.as_os_str());
    // Any write to the file, even one that restores its time, changes its ctime.
    let stamp = || {
        let file = path.metadata().ok()?;
        let state = (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        Some(Digest::of_value(&(image.digest(), env!("CARGO_PKG_VERSION"), state)))
    };
    if let Some((noted, digest)) = store.note::<(Digest, Digest)>(&subject)
        && Some(noted) == stamp()
    {
        return Ok(digest);
    }
    let label = format!("write {}", path.display());
    let digest = activity(observer, &label, || {
        convert(store, image, path).with_context(|| format!("cannot write `{}`", path.display()))
    })?;
    store.set_note(&subject, &(stamp(), digest))?;
    Ok(digest)
}

fn convert(store: &Store, image: &Image, path: &Path) -> Result<Digest> {
    let layers = image.manifest.layers.iter().zip(&image.config.rootfs.diff_ids);
    let blobs: Vec<_> = layers
        .map(|(descriptor, &diff_id)| Blob { descriptor: descriptor.clone(), diff_id })
        .collect();
    let folder = atomic::folder_of(path);
    fs_err::create_dir_all(folder)?;
    atomic::sweep(folder)?;
    let draft = Draft::new(folder, atomic::EXECUTABLE)?;
    sif::write(image, store.stack(&blobs)?, &mut BufWriter::with_capacity(1 << 20, draft.file()))?;

    // The disk syncs while the processor hashes.
    let (synced, hashed) = std::thread::scope(|scope| {
        let sync = scope.spawn(|| draft.file().sync_all());
        let hashed = fs_err::File::open(draft.path()).and_then(Digest::of_reader);
        (sync.join().expect("syncing does not panic"), hashed)
    });
    let (digest, _) = synced.and(hashed)?;
    draft.commit(path)?;
    Ok(digest)
}
