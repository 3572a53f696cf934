//! `path` sources: a file or a folder of the project's, or of the catalogue's.
//!
//! Only what git would keep counts: names, content, links and the executable bit. So the digest is the
//! same in every checkout, under every umask.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use globset::{Glob, GlobSet, GlobSetBuilder};
use include_dir::DirEntry;

use crate::digest::{Digest, Hashing};
use crate::lock::Lock;
use crate::scratch::{at, make_folder, set_meta, set_time};
use crate::spec::{Location, Source};
use crate::tree::{EPOCH, Entry, Kind, join};
use crate::{host, project};

/// Never part of a source: history, and imgbuild's own products, which change with the source.
const ALWAYS_EXCLUDED: [&str; 4] = [".git", "*.sif", "*.oci", ".imgbuild-draft-*"];

pub struct PathSource {
    /// Files and links, sorted. A source that is one file has that file's name.
    items: Vec<(Entry, Content)>,
    is_file: bool,
}

enum Content {
    Disk(PathBuf),
    Embedded(&'static [u8]),
}

impl PathSource {
    pub fn read(source: &Source, path: &str, exclude: &[String]) -> Result<Self> {
        let mut excluded = GlobSetBuilder::new();
        for pattern in ALWAYS_EXCLUDED.into_iter().chain(exclude.iter().map(String::as_str)) {
            let glob = Glob::new(pattern.trim_start_matches("./").trim_end_matches('/'));
            excluded.add(glob.map_err(|error| source.error(format!("bad `exclude`: {error}")))?);
        }
        let mut walk = Walk { excluded: excluded.build()?, items: Vec::new() };
        let location = source.locate(path);
        let name = Path::new(path).file_name().unwrap_or_default().as_bytes();
        let is_file = match &location {
            Location::Disk(file) if file.is_file() => {
                walk.disk(&fs_err::canonicalize(file)?, name).map(|()| true)?
            }
            Location::Disk(folder) if folder.is_dir() => {
                walk.disk_folder(folder, b"").map(|()| false)?
            }
            Location::Catalogue(path) if let Some(entry) = project::in_catalogue(path) => {
                let is_file = entry.as_file().is_some();
                walk.embedded(entry, if is_file { name } else { b"" });
                is_file
            }
            _ => bail!(
                source
                    .error(format!("there is no file or folder at `{location}`"))
                    .hint("a relative path counts from the file that holds it")
            ),
        };
        walk.items.sort_by(|(a, _), (b, _)| a.path.cmp(&b.path));
        Ok(Self { items: walk.items, is_file })
    }

    pub fn digest(&self) -> Digest {
        let described = self.items.iter().map(|(entry, _)| match &entry.kind {
            Kind::File { digest, .. } => (&entry.path, entry.meta.mode, *digest),
            Kind::Symlink(target) => (&entry.path, 0, Digest::of(target)),
            other => unreachable!("a source has no {other:?}"),
        });
        Digest::of_value(&(self.is_file, described.collect::<Vec<_>>()))
    }

    /// Its name, if the source is one file and not a folder.
    pub fn single_file(&self) -> Option<String> {
        self.items.first().filter(|_| self.is_file).map(|(entry, _)| entry.path.to_string())
    }

    pub fn size(&self) -> u64 {
        self.items.iter().map(|(entry, _)| entry.size()).sum()
    }

    /// Copies it into a new folder, with fixed modes and times.
    pub fn copy_to(&self, root: &Path) -> Result<()> {
        let mut folders = std::collections::BTreeSet::from([root.to_owned()]);
        for (entry, content) in &self.items {
            let place = at(root, &entry.path);
            folders
                .extend(place.ancestors().skip(1).take_while(|it| *it != root).map(Path::to_owned));
            fs_err::create_dir_all(place.with_file_name(""))?;
            if let Kind::Symlink(target) = &entry.kind {
                fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), &place)?;
                set_time(&place, EPOCH)?;
                continue;
            }
            let mut copy = Hashing::new(fs_err::File::create(&place)?);
            io::copy(&mut content.open()?, &mut copy)?;
            let (digest, size) = copy.digest_and_size();
            ensure!(
                entry.kind == Kind::File { size, digest },
                "`{}` changed while it was read",
                entry.path
            );
            set_meta(&place, entry.meta)?;
        }
        Ok(folders.iter().rev().try_for_each(|folder| make_folder(folder, 0o755))?)
    }
}

impl Content {
    fn open(&self) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::Disk(path) => Box::new(fs_err::File::open(path)?),
            Self::Embedded(bytes) => Box::new(*bytes),
        })
    }
}

struct Walk {
    excluded: GlobSet,
    items: Vec<(Entry, Content)>,
}

impl Walk {
    /// A pattern matches a whole path or a last name.
    fn is_excluded(&self, path: &[u8]) -> bool {
        let path = Path::new(OsStr::from_bytes(path));
        self.excluded.is_match(path)
            || path.file_name().is_some_and(|name| self.excluded.is_match(name))
    }

    fn disk_folder(&mut self, folder: &Path, path: &[u8]) -> Result<()> {
        for name in host::list(folder)? {
            let (place, path) = (folder.join(&name), join(path, name.as_bytes()));
            if !self.is_excluded(&path) && !is_lock(&place) {
                self.disk(&place, &path)?;
            }
        }
        Ok(())
    }

    fn disk(&mut self, place: &Path, path: &[u8]) -> Result<()> {
        let found = fs_err::symlink_metadata(place)?;
        let entry = if found.is_dir() {
            return self.disk_folder(place, path);
        } else if found.is_symlink() {
            Entry::new(
                path,
                0o777,
                Kind::Symlink(fs_err::read_link(place)?.as_os_str().as_bytes().into()),
            )
        } else if found.is_file() {
            let (digest, size) = Digest::of_reader(fs_err::File::open(place)?)?;
            let mode = if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
            Entry::new(path, mode, Kind::File { size, digest })
        } else {
            return Ok(());
        };
        self.items.push((entry, Content::Disk(place.into())));
        Ok(())
    }

    fn embedded(&mut self, entry: &'static DirEntry<'static>, path: &[u8]) {
        if let Some(file) = entry.as_file() {
            self.items.push((
                Entry::file(path, 0o644, file.contents()),
                Content::Embedded(file.contents()),
            ));
        }
        for child in entry.children() {
            let path = join(path, child.path().file_name().unwrap_or_default().as_bytes());
            if !self.is_excluded(&path) {
                self.embedded(child, &path);
            }
        }
    }
}

/// A lock holds its sources' digests, so it cannot be part of one.
fn is_lock(file: &Path) -> bool {
    let mut start = [0; Lock::HEADING.len()];
    file.extension().is_some_and(|extension| extension == "lock")
        && file.is_file()
        && std::fs::File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == Lock::HEADING.as_bytes()
}
