//! One file from which a spec builds on a machine with an empty store and no network. It is a tar:
//!
//! ```text
//! bundle.json          the format's version, and what to build
//! imgbuild             the binary that wrote it, since only the same version gives the same bytes
//! project/             the spec, its layers and its lock
//! sources/HEX/NAME     the `path` sources that lie outside those
//! blobs/HEX            packages, fetched sources, uv and the base image
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Event, activity};
use crate::format::oci::{Descriptor, MAX_JSON_SIZE};
use crate::format::tree::{EPOCH, Kind};
use crate::ops::Context;
use crate::ops::resolve::{LockedVariant, provenance};
use crate::recipe::lock::Lock;
use crate::recipe::spec::{Library, SourceAddress};
use crate::sources::file_set::FileSet;
use crate::sources::path::PathSource;
use crate::storage::scratch::Work;
use crate::system::atomic_file::{self, AtomicFile};
use crate::system::project::{FoundSpec, bundled_source};

const FORMAT_VERSION: u32 = 1;
/// It locked requirements as they stood, and passed over channels and `--no-binary`. Its bundles are read so.
const FIRST_RELEASE: &str = "0.1.0";
const HEAD: &str = "bundle.json";

/// What a bundle was made for. `make` builds this unless it is told otherwise.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BuildRequest {
    pub name: String,
    pub gpus: Vec<String>,
    pub set: BTreeMap<String, String>,
    pub without: BTreeSet<String>,
}

#[derive(Serialize, Deserialize)]
struct Head {
    version: u32,
    imgbuild: String,
    spec: PathBuf,
    order: BuildRequest,
    /// A tar that is cut between two entries looks whole.
    blobs: usize,
}

pub fn is_bundle(path: &Path) -> bool {
    let mut start = [0; HEAD.len() + 1];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.strip_suffix(&[0]) == Some(HEAD.as_bytes())
}

/// Returns the number of blobs in it.
pub fn write(
    context: &Context<'_>,
    found: &FoundSpec,
    variants: &[LockedVariant],
    order: BuildRequest,
    path: &Path,
) -> Result<usize> {
    ensure!(
        !path.exists() || is_bundle(path),
        Diagnostic::bad_input(format!("`{}` is in the way, and is not a bundle", path.display()))
            .hint("name another file with `-o`")
    );
    let blobs = fetch_blobs(context, variants)?;
    let files = files(found, variants)?;
    let head = Head {
        version: FORMAT_VERSION,
        imgbuild: env!("CARGO_PKG_VERSION").into(),
        spec: found.spec_in_project(),
        order,
        blobs: blobs.len(),
    };

    activity(context.observer, &format!("write {}", path.display()), || {
        let mut draft = AtomicFile::beside(path, atomic_file::WRITABLE)?;
        let mut tar = tar::Builder::new(BufWriter::with_capacity(1 << 20, &mut draft));
        let head = serde_json::to_vec_pretty(&head)?;
        tar.append_data(&mut header(head.len() as u64, 0o644), HEAD, head.as_slice())?;
        append_file(&mut tar, "imgbuild", Path::new("/proc/self/exe"), 0o755)?;
        for (entry, content) in files.iter() {
            let mut header = header(entry.size(), entry.meta.mode.into());
            let name = OsStr::from_bytes(&entry.path);
            if let Kind::Symlink(target) = &entry.kind {
                header.set_entry_type(EntryType::Symlink);
                // `append_link` tidies a target, which would change the source's digest.
                match header.set_link_name_literal(target) {
                    Ok(()) => tar.append_data(&mut header, name, std::io::empty())?,
                    Err(_) => tar.append_link(&mut header, name, OsStr::from_bytes(target))?,
                }
            } else {
                tar.append_data(&mut header, name, content.open()?.take(entry.size()))?;
            }
        }
        for digest in &blobs {
            append_file(
                &mut tar,
                &format!("blobs/{}", digest.hex()),
                &context.store.blob_path(*digest),
                0o644,
            )?;
        }
        tar.into_inner()?.flush()?;
        draft.commit(path)
    })?;
    Ok(blobs.len())
}

fn fetch_blobs(context: &Context<'_>, variants: &[LockedVariant]) -> Result<BTreeSet<Digest>> {
    let downloads = variants.iter().map(LockedVariant::downloads).collect::<Result<Vec<_>>>()?;
    let downloads: Vec<_> = downloads.into_iter().flatten().collect();
    context.fetcher.fetch_all(&downloads)?;
    let mut blobs: BTreeSet<_> = downloads.iter().map(|download| download.digest).collect();
    for base in variants.iter().filter_map(|variant| variant.base.as_ref()) {
        blobs
            .extend(base.import(&context.fetcher)?.blobs.iter().map(|blob| blob.descriptor.digest));
        blobs.extend([base.root, base.image.digest(), base.image.manifest.config.digest]);
    }
    Ok(blobs)
}

fn files(found: &FoundSpec, variants: &[LockedVariant]) -> Result<FileSet> {
    let lock = Lock::union(variants.iter().map(|it| &it.lock));
    let mut files = FileSet::default();
    for LockedVariant { variant, .. } in variants {
        if let Some(file) =
            variant.files.iter().find(|it| found.project.relative(it.location()).is_none())
        {
            bail!(
                Diagnostic::bad_input(format!("`{}` lies outside the project", file.location()))
                    .hint("a bundle holds one project; copy the file into it")
            );
        }
        files.graft("project", &provenance::project(found, variant, &lock)?);
        for (_, source) in variant.layers.iter().flat_map(crate::recipe::spec::Layer::sources) {
            if let SourceAddress::Path { path, location, selection } = &source.value
                && found.project.among_recipes(location).is_none()
            {
                let source = PathSource::read(source, location, selection)?;
                source.add_to(&mut files, &bundled_source(source.digest(), path));
            }
        }
    }
    Ok(files)
}

fn header(size: u64, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_size(size);
    header.set_mode(mode);
    header.set_mtime(EPOCH.into());
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn append_file(
    tar: &mut tar::Builder<impl Write>,
    name: &str,
    file: &Path,
    mode: u32,
) -> Result<()> {
    let file = fs_err::File::open(file)?;
    Ok(tar.append_data(&mut header(file.metadata()?.len(), mode), name, file)?)
}

pub struct Opened {
    pub found: FoundSpec,
    pub order: BuildRequest,
    /// Holds the project for as long as it is used.
    _folder: Work,
}

/// Takes a bundle's blobs into the store, each checked by hash, and its project into scratch.
pub fn open(context: &Context<'_>, path: &Path) -> Result<Opened> {
    let damaged = || Diagnostic::bad_input(format!("cannot read the bundle `{}`", path.display()));
    let folder = context.scratch()?.work()?;
    let head = activity(context.observer, &format!("read {}", path.display()), || {
        unpack(context, path, &folder.path)
    });
    let head = head.map_err(|error| {
        if error.is::<Diagnostic>() {
            error
        } else {
            error.context(damaged().hint("copy it again"))
        }
    })?;
    if head.imgbuild != env!("CARGO_PKG_VERSION") {
        let warning = format!(
            "imgbuild {} made this bundle; for the same bytes, use the `imgbuild` inside it",
            head.imgbuild
        );
        context.observer.notify(Event::Warning(&warning));
    }
    let spec = crate::storage::scratch::below(&folder.path.join("project"), &head.spec);
    let mut found = FoundSpec::in_bundle(&spec, &folder.path).with_context(damaged)?;
    if head.imgbuild == FIRST_RELEASE {
        found.is_of_first_release = true;
        atomic_file::write(&folder.path.join("project/layers/gpu-packages.toml"), b"")?;
    }
    Ok(Opened { found, order: head.order, _folder: folder })
}

fn unpack(context: &Context<'_>, path: &Path, folder: &Path) -> Result<Head> {
    let mut archive = tar::Archive::new(fs_err::File::open(path)?);
    let mut entries = archive.entries_with_seek()?;
    let head: serde_json::Value =
        serde_json::from_reader(entries.next().context("it is empty")??.take(MAX_JSON_SIZE))?;
    if head["version"] != FORMAT_VERSION {
        bail!(
            Diagnostic::bad_input(format!(
                "the bundle has format version {}, and this imgbuild reads {FORMAT_VERSION}",
                head["version"]
            ))
            .hint("take the right imgbuild out of it: `tar -xf BUNDLE imgbuild`")
        );
    }
    let mut blobs = 0;
    for entry in entries {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        if let Ok(digest) = name.strip_prefix("blobs") {
            let blob = Descriptor::new("", digest.to_string_lossy().parse()?, entry.size());
            context.store.add_blob(&blob, || Ok(entry))?;
            blobs += 1;
        } else if name.starts_with("project") || name.starts_with("sources") {
            entry.unpack_in(folder)?;
        }
    }
    ensure!(head["blobs"] == blobs, "it is cut short");
    Ok(serde_json::from_value(head)?)
}
