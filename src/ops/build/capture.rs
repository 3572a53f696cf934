//! Turns what a step left in its sandbox into layers.

use std::io;
use std::path::Path;

use anyhow::{Result, bail};
use bstr::ByteSlice;

use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::is_inside;
use crate::format::blob::{link_duplicates, split_by_gpu, split_by_size};
use crate::format::oci::Blob;
use crate::format::tree::{Entry, Kind, Tree, diff};
use crate::ops::Context;
use crate::ops::resolve::provenance;
use crate::packages::pypi::installed::distribution_at;
use crate::recipe::plan::{Action, Step};
use crate::recipe::spec::{Ecosystem, Layer, PathPatterns};
use crate::sources::file_set::FileSet;
use crate::storage::sandbox::MOUNT_POINTS;
use crate::storage::scratch::{Scan, at, make_folder};
use crate::storage::store::{Output, Store};

/// Registries and proxies balk at much larger blobs.
const BLOB_CONTENT_LIMIT: u64 = 2 << 30;
const LOADER_CACHE: &str = "etc/ld.so.cache";

/// Files here record when or where a step ran, or belong to all layers at once. The folders stay.
const VOLATILE_FOLDERS: [&str; 4] =
    ["var/cache/fontconfig", "var/cache/ldconfig", "var/cache/man", "var/log"];
const VOLATILE_FILES: [&str; 7] = [
    LOADER_CACHE,
    "etc/machine-id",
    "var/cache/debconf/config.dat-old",
    "var/cache/debconf/templates.dat-old",
    "var/lib/dbus/machine-id",
    "var/lib/dpkg/diversions-old",
    "var/lib/dpkg/status-old",
];

/// Adds to a finish step's upper folder what no layer could: the mount points, and the record.
pub fn add_finishing_files(upper: &Path, before: &Tree, record: &FileSet) -> Result<()> {
    for (name, mode) in MOUNT_POINTS {
        if before.get(name).is_none() && name != "build" {
            make_folder(&upper.join(name), mode)?;
        }
    }
    let folder = before.real_path(provenance::FOLDER)?;
    for (end, _) in folder.iter().enumerate().filter(|(_, byte)| **byte == b'/') {
        let mode = before.get(&folder[..end]).map_or(0o755, |it| it.meta.mode);
        make_folder(&at(upper, &folder[..end]), mode.into())?;
    }
    record.copy_to(&at(upper, &folder))
}

/// Packs the difference that `upper` makes to `before`, and leaves it unpacked for the steps above.
pub fn capture(
    context: &Context<'_>,
    step: &Step,
    layer: Option<&Layer>,
    upper: &Path,
    before: &Tree,
) -> Result<Output> {
    let mut scan = Scan::of(upper)?;
    let is_finish = matches!(step.action, Action::Finish { .. });
    scan.entries.retain(|entry| !is_volatile(entry) || is_finish && entry.path == LOADER_CACHE);
    if is_finish {
        // The record replaces a base image's.
        scan.entries.push(Entry::new(before.real_path(provenance::FOLDER)?, 0, Kind::Opaque));
    }
    scan.hash()?;
    let mut after = before.clone();
    after.apply(&std::mem::take(&mut scan.entries))?;
    let changes = diff(before, &after);
    drop(after);
    if matches!(step.action, Action::Script { .. }) {
        changes.iter().try_for_each(|change| check_scripted(change, before))?;
        changes.iter().try_for_each(|change| check_python_package(change, layer, before))?;
        changes.iter().try_for_each(|change| check_editable(change, upper))?;
    }

    let mut output = Output::default();
    for (gpu, part) in split_by_gpu(changes, &PathPatterns::new(&step.kernel_files)?) {
        for entries in split_by_size(part, BLOB_CONTENT_LIMIT) {
            output.push(pack(context.store, entries, upper)?, gpu.clone());
        }
    }
    for part in output.parts() {
        context.scratch()?.unpack(context.store, &part, Some(upper))?;
    }
    Ok(output)
}

fn pack(store: &Store, mut entries: Vec<Entry>, upper: &Path) -> Result<Blob> {
    link_duplicates(&mut entries);
    store.add_layer(|writer| {
        entries.into_iter().try_for_each(|entry| match entry.kind {
            Kind::File { .. } => {
                let content = fs_err::File::open(at(upper, &entry.path))?;
                writer.append(entry, content)
            }
            _ => writer.append(entry, io::empty()),
        })
    })
}

fn is_volatile(entry: &Entry) -> bool {
    let is_in_volatile_folder =
        VOLATILE_FOLDERS.iter().any(|it| is_inside(&entry.path, it.as_bytes()));
    VOLATILE_FILES.iter().any(|file| entry.path == *file)
        || is_in_volatile_folder && matches!(entry.kind, Kind::File { .. })
}

fn check_scripted(change: &Entry, before: &Tree) -> Result<()> {
    let path = &change.path;
    let is_dpkg_state = (path == "var/lib/dpkg" || is_inside(path, b"var/lib/dpkg"))
        && !is_inside(path, b"var/lib/dpkg/alternatives")
        && !path.contains_str("/lock");
    if is_dpkg_state && change.kind != Kind::Directory {
        bail!(
            Diagnostic::failure(format!("the script changed dpkg's state (`/{path}`)"))
                .hint("list Debian packages under `deb`, or under `build.deb` for the build only")
        );
    }
    let was_link_to_folder = before.get(path).is_some_and(|old| !old.is_directory())
        && before.follow(path).is_some_and(crate::format::tree::Node::is_directory);
    if was_link_to_folder && change.kind == Kind::Directory {
        bail!(
            Diagnostic::failure(format!("the script put a folder in place of the link `/{path}`"))
                .hint("write through the link instead; with tar, pass `--keep-directory-symlink`")
        );
    }
    Ok(())
}

/// Nothing may swap the ROCm torch for the CUDA one behind the lock's back.
fn check_python_package(change: &Entry, layer: Option<&Layer>, before: &Tree) -> Result<()> {
    let record =
        change.path.strip_suffix(b"/RECORD").filter(|_| before.get(&change.path).is_some());
    let Some(folder) = record.or((change.kind == Kind::Whiteout).then_some(&change.path)) else {
        return Ok(());
    };
    let Some((name, version)) = distribution_at(folder) else {
        return Ok(());
    };
    if !layer.is_some_and(|it| it.supplied(Ecosystem::Pypi).any(|supply| supply.value.name == name))
    {
        bail!(
            Diagnostic::failure(format!("the script replaced or removed the Python package {name} {version}"))
                .hint(format!("give pip `--no-deps`; if that is what the layer is for, add `supplies = [\"pypi:{name}==VERSION\"]`"))
        );
    }
    Ok(())
}

/// `pip install -e` leaves a pointer to the source, and `/build` is in no image.
fn check_editable(change: &Entry, upper: &Path) -> Result<()> {
    let (folder, name) = crate::base::image_path::split(&change.path);
    let is_pointer = name.ends_with(b".pth")
        || name.ends_with(b".egg-link")
        || name.starts_with(b"_") && name.contains_str("editable");
    if !is_pointer || !folder.ends_with(b"-packages") || !matches!(change.kind, Kind::File { .. }) {
        return Ok(());
    }
    let text = fs_err::read(at(upper, &change.path))?;
    let mut words = text.split(|byte| b"\n'\"".contains(byte));
    if words.any(|word| word == b"/build" || word.starts_with(b"/build/")) {
        bail!(
            Diagnostic::failure(format!("the script installed a package in place: `/{}` points into /build, which is in no image", change.path))
                .hint("leave `-e` out, or list the folder under `pypi` and let imgbuild build it")
        );
    }
    Ok(())
}
