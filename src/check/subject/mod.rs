//! What is checked, in one form whatever it came as: a tree, and the facts of each binary in it.

mod open;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bstr::{BStr, BString, ByteSlice};
use rayon::prelude::*;

use super::finding::{Finding, Level};
use super::owners::Owners;
use crate::binary::Facts;
use crate::layer::{self, FILES_PER_TASK, Layer};
use crate::region::Region;
use crate::scratch::at;
use crate::spec::{Check, Waiver};
use crate::squashfs;
use crate::target::Target;
use crate::tree::{Kind, Node, Origin, Tree, join, split};

/// Of a package list or a script.
const MAX_TEXT: u64 = 64 << 20;

pub struct Subject {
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
    closed: Vec<BString>,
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
    Layers(Vec<Arc<Layer>>),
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
        read: impl Fn(Region<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let entries = files.iter().map(|&(origin, size)| (origin.entry, size));
        match self {
            Self::Layers(layers) => {
                let reader = RefCell::new(layer::Reader::open(&layers[files[0].0.layer])?);
                let file = |entry| layer::Reader::file(&reader, entry);
                entries.map(|(entry, size)| read(Region::new(&file(entry), size))).collect()
            }
            Self::Squashfs { file, place: (offset, size), contents } => {
                let reader = contents.reader(Region::new(file, u64::MAX).part(*offset, *size)?);
                entries.map(|(entry, size)| read(Region::new(&reader.file(entry), size))).collect()
            }
            Self::Disk(paths) => entries.map(|(entry, _)| on_disk(&paths[entry], &read)).collect(),
        }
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
fn on_disk<T>(path: &Path, read: impl FnOnce(Region<'_>) -> Result<T>) -> Result<T> {
    match fs_err::File::open(path) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            read(Region::new(&Vec::new(), 0))
        }
        file => {
            let file = file?;
            read(Region::new(&file, file.metadata()?.len()))
        }
    }
}

fn located(node: &Node) -> Option<(Origin, u64)> {
    let Kind::File { size, .. } = node.kind else { return None };
    Some((node.origin, size))
}

impl Subject {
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
        read: impl Fn(Region<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.is_on_host {
            let real = self.find_file(path);
            return real.map(|real| on_disk(&at(Path::new("/"), &real), read)).transpose();
        }
        let Some(file) = self.tree.follow(path).and_then(located) else { return Ok(None) };
        Ok(self.contents.each(&[file], read)?.pop())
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
        self.maker(path).is_some_and(|maker| maker.ends_with(": script"))
    }

    fn package(&self, path: &[u8]) -> Option<&str> {
        self.owners.get_or_init(|| Owners::of(self)).of_file(path)
    }

    /// Whether it is as a package's makers shipped it.
    pub fn is_vendor_s(&self, path: &[u8]) -> bool {
        !self.is_scripted(path) && self.package(path).is_some()
    }

    /// A finding that is yet to say something.
    pub fn finding(&self, level: Level, check: Check, path: &BStr) -> Finding {
        let inside =
            || self.tree.get(path)?.children.keys().find_map(|it| self.package(&join(path, it)));
        Finding {
            level,
            check,
            path: format!("/{path}"),
            message: String::new(),
            remedy: String::new(),
            layer: self.maker(path).cloned(),
            package: inside()
                .or_else(|| self.package(path))
                .filter(|_| !path.is_empty())
                .map(String::from),
            waived: None,
        }
    }

    /// What is damaged, and what could not be read.
    pub fn unread(&self) -> impl Iterator<Item = Finding> {
        let closed = self.closed.iter().map(|path| {
            let finding = self.finding(Level::NotChecked, Check::Permissions, path.as_bstr());
            finding.says("is closed to you", "ask its owner to check it, or to open it")
        });
        let binaries = self.binaries.iter().filter_map(|(path, facts)| {
            if facts.is_opaque {
                let finding =
                    self.finding(Level::NotChecked, Check::MissingLibrary, path.as_bstr());
                return Some(
                    finding.says("has no section headers", "try it, or take a copy that has them"),
                );
            }
            let damage = facts.damage.as_ref()?;
            // Packages and checkouts hold broken binaries for their own tests.
            let is_for_use = self.is_one_file
                || path.contains_str(".so")
                || self.tree.get(path)?.meta.mode & 0o100 != 0;
            let level =
                if is_for_use && !self.is_vendor_s(path) { Level::Error } else { Level::Warning };
            let finding = self.finding(level, Check::Damaged, path.as_bstr());
            Some(finding.says(format!("is damaged: {damage}"), "build or fetch it again"))
        });
        closed.chain(binaries)
    }
}
