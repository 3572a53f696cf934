//! What is checked, in one form whatever it came as: a tree, and the facts of each binary in it.

mod environment;
mod open;
mod package_owners;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bstr::{BStr, BString};
use rayon::prelude::*;

use crate::base::byte_range::ByteRange;
use crate::base::digest::{Digest, Hashing};
use crate::base::image_path::{join, split};
use crate::base::target::Target;
use crate::format::binary::Facts;
use crate::format::blob::{self, FILES_PER_TASK, IndexedBlob};
use crate::format::squashfs;
use crate::format::tree::{Kind, Node, Origin, Tree};
use crate::recipe::spec::Waiver;
use crate::storage::scratch::at;
use package_owners::Owners;

/// Of a package list or a script.
const MAX_TEXT: u64 = 64 << 20;

pub struct Files {
    pub tree: Tree,
    /// By real path. Empty at [`Depth::Glance`].
    pub binaries: BTreeMap<BString, Arc<Facts>>,
    pub env: BTreeMap<String, String>,
    /// The one that it was built for.
    pub target: Option<Target>,
    pub waivers: Vec<Waiver>,
    /// Whether the tree is a part of this machine, whose libraries it then uses.
    pub is_on_host: bool,
    /// Whether the user named just one file.
    pub is_one_file: bool,
    depth: Depth,
    /// What this user may not read.
    pub closed: Vec<BString>,
    contents: Contents,
    /// What made each layer.
    makers: Vec<String>,
    /// The layers of a SIF's nodes, whose own origins do not tell.
    layers: Option<BTreeMap<Origin, usize>>,
    owners: OnceCell<Owners>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Every file is read.
    Whole,
    /// A file is read when it is asked for. Thousands of ranks can afford that.
    Glance,
}

enum Contents {
    Layers(Vec<Arc<IndexedBlob>>),
    Squashfs {
        file: fs_err::File,
        place: (u64, u64),
        contents: squashfs::Contents,
    },
    /// By entry.
    Disk(Vec<PathBuf>),
}

impl Contents {
    /// Calls `read` with each of `files`, which are given with their sizes and lie in one layer.
    fn each<T>(
        &self,
        files: &[(Origin, u64)],
        read: impl Fn(ByteRange<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let entries = files.iter().map(|&(origin, size)| (origin.entry, size));
        match self {
            Self::Layers(layers) => {
                let reader = RefCell::new(blob::Reader::open(&layers[files[0].0.layer])?);
                let file = |entry| blob::Reader::file(&reader, entry);
                entries.map(|(entry, size)| read(ByteRange::new(&file(entry), size))).collect()
            }
            Self::Squashfs { file, place: (offset, size), contents } => {
                let reader = contents.reader(ByteRange::new(file, u64::MAX).part(*offset, *size)?);
                entries
                    .map(|(entry, size)| read(ByteRange::new(&reader.file(entry), size)))
                    .collect()
            }
            Self::Disk(paths) => entries.map(|(entry, _)| on_disk(&paths[entry], &read)).collect(),
        }
    }

    /// Files of a squashfs share blocks, so they are best read in this order.
    fn position(&self, file: Origin) -> Option<u64> {
        let Self::Squashfs { contents, .. } = self else { return None };
        contents.position(file.entry)
    }

    fn scan(&self, files: &[(Origin, u64)]) -> Result<Vec<(Origin, Facts)>> {
        let scan = |run: &[(Origin, u64)]| {
            let found = run.iter().zip(self.each(run, Facts::of)?);
            Ok(found.filter_map(|(file, facts)| Some((file.0, facts?))).collect())
        };
        let runs: Result<Vec<Vec<_>>> = files.par_chunks(FILES_PER_TASK).map(scan).collect();
        Ok(runs?.into_iter().flatten().collect())
    }
}

/// A file that this user may not read counts as empty here, and is reported as closed.
fn on_disk<T>(path: &Path, read: impl FnOnce(ByteRange<'_>) -> Result<T>) -> Result<T> {
    match fs_err::File::open(path) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            read(ByteRange::new(&Vec::new(), 0))
        }
        file => {
            let file = file?;
            read(ByteRange::new(&file, file.metadata()?.len()))
        }
    }
}

fn digest_of(file: ByteRange<'_>) -> Result<Digest> {
    const PIECE: usize = 1 << 20;
    let mut hashing = Hashing::new(std::io::sink());
    for offset in (0..file.len).step_by(PIECE) {
        hashing.write_all(&file.after(offset)?.head(PIECE as u64)?)?;
    }
    Ok(hashing.digest_and_size().0)
}

fn located(node: &Node) -> Option<(Origin, u64)> {
    let Kind::File { size, .. } = node.kind else { return None };
    Some((node.origin, size))
}

impl Files {
    /// The real path of the file at `path`, if there is one.
    pub fn find_file(&self, path: &[u8]) -> Option<BString> {
        if self.is_on_host {
            let real = at(Path::new("/"), path).canonicalize().ok().filter(|it| it.is_file())?;
            return Some(real.into_os_string().into_vec()[1..].into());
        }
        self.tree.follow(path).and_then(located)?;
        self.tree.real_path(path).ok()
    }

    pub fn facts(&self, real_path: &BStr) -> Option<Arc<Facts>> {
        let is_unread = self.is_on_host || self.depth == Depth::Glance;
        let read = || is_unread.then(|| self.with_file(real_path, Facts::of))?.ok()??.map(Arc::new);
        self.binaries.get(real_path).cloned().or_else(read)
    }

    /// The first path whose last name starts with one of `names`.
    pub fn find_named(&self, names: &[&str]) -> Option<BString> {
        let mut paths = self.tree.walk().map(|(path, _)| path);
        paths.find(|path| names.iter().any(|name| split(path).1.starts_with(name.as_bytes())))
    }

    /// `None` if there is no file at `path`.
    pub fn with_file<T>(
        &self,
        path: &[u8],
        read: impl Fn(ByteRange<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.is_on_host {
            let real = self.find_file(path);
            return real.map(|real| on_disk(&at(Path::new("/"), &real), read)).transpose();
        }
        let Some(file) = self.tree.follow(path).and_then(located) else { return Ok(None) };
        Ok(self.contents.each(&[file], read)?.pop())
    }

    /// What tells a file's content without reading it: its layer, and its place there.
    pub fn place_in_layer(&self, origin: Origin) -> Option<(Digest, usize)> {
        let Contents::Layers(layers) = &self.contents else { return None };
        Some((layers[origin.layer].index.blob, origin.entry))
    }

    /// Hashes `files`, on all cores.
    pub fn digests<'n>(
        &self,
        files: impl Iterator<Item = &'n Node>,
    ) -> Result<BTreeMap<Origin, Digest>> {
        let contents = &self.contents;
        let mut files = Vec::from_iter(files.filter_map(located));
        files.sort_by_key(|&(origin, _)| (contents.position(origin), origin));
        let by_layer = files.chunk_by(|a, b| a.0.layer == b.0.layer);
        let runs = Vec::from_iter(by_layer.flat_map(|files| files.chunks(FILES_PER_TASK)));
        let hashed: Result<Vec<_>> =
            runs.par_iter().map(|run| contents.each(run, digest_of)).collect();
        Ok(files.iter().map(|it| it.0).zip(hashed?.into_iter().flatten()).collect())
    }

    /// A list or a script. It is empty if it is missing or cannot be read.
    pub fn text(&self, path: impl AsRef<[u8]>) -> Vec<u8> {
        let text = self.with_file(path.as_ref(), |file| file.head(MAX_TEXT));
        text.ok().flatten().unwrap_or_default()
    }

    /// The folders of a search path in its environment.
    pub fn folders_in(&self, variable: &str) -> Vec<BString> {
        let folders = self.env.get(variable).into_iter().flat_map(|value| value.split(':'));
        let real = |folder: &str| self.tree.real_path(folder).ok();
        folders.filter(|it| it.starts_with('/')).filter_map(real).collect()
    }

    pub fn find_program(&self, name: &str) -> Option<BString> {
        if name.starts_with('/') {
            return self.find_file(name.as_bytes());
        }
        self.folders_in("PATH").iter().find_map(|it| self.find_file(&join(it, name.as_bytes())))
    }

    pub fn maker(&self, path: &[u8]) -> Option<&String> {
        let origin = self.tree.get(path)?.origin;
        let layer = self.layers.as_ref().map_or(Some(&origin.layer), |it| it.get(&origin))?;
        self.makers.get(*layer)
    }

    /// Whether a layer's script made it, so that the image's author can mend it.
    pub fn is_scripted(&self, path: &[u8]) -> bool {
        self.scripted_by(path).is_some()
    }

    /// The layer whose script made it.
    pub fn scripted_by(&self, path: &[u8]) -> Option<&str> {
        self.maker(path)?.strip_suffix(": script")
    }

    pub fn package(&self, path: &[u8]) -> Option<&str> {
        self.owners.get_or_init(|| Owners::of(self)).of_file(path)
    }

    /// Whether it is as a package's makers shipped it.
    pub fn is_from_vendor(&self, path: &[u8]) -> bool {
        !self.is_scripted(path) && self.package(path).is_some()
    }
}
