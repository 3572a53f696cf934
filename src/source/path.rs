//! `path` sources: a file or a folder of the project's, or of the catalogue's.
//!
//! Only names, content, links and the executable bit count. So the digest is the same in every
//! checkout, under every umask.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use globset::{Glob, GlobSet, GlobSetBuilder};
use include_dir::DirEntry;

use super::files::{Content, FileSet};
use crate::digest::Digest;
use crate::lock::Lock;
use crate::spec::{Location, Source};
use crate::tree::{Entry, Kind, join};
use crate::{atomic, cache_tag, host, project};

/// Never part of a source: history, and what a build itself writes, which would change it.
const ALWAYS_EXCLUDED: [&str; 6] = [".git", "*.sif", "*.oci", "*.sqsh", "*.bundle", "slurm-*.out"];

pub struct PathSource {
    /// A source that is one file has that file's name.
    pub files: FileSet,
    is_file: bool,
}

impl PathSource {
    pub fn read(source: &Source, location: &Location, exclude: &[String]) -> Result<Self> {
        let mut excluded = GlobSetBuilder::new();
        let drafts = format!("{}*", atomic::PREFIX);
        for pattern in
            ALWAYS_EXCLUDED.into_iter().chain(exclude.iter().chain([&drafts]).map(String::as_str))
        {
            let glob = Glob::new(pattern.trim_start_matches("./").trim_end_matches('/'));
            excluded.add(glob.map_err(|error| source.error(format!("bad `exclude`: {error}")))?);
        }
        let mut walk = Walk { excluded: excluded.build()?, files: FileSet::default() };
        let path = location.path();
        let name = path.file_name().unwrap_or_default().as_bytes();
        let is_file = match location {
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
        Ok(Self { files: walk.files, is_file })
    }

    pub fn digest(&self) -> Digest {
        Digest::of_value(&(self.is_file, self.files.digest()))
    }

    /// Its name, if the source is one file and not a folder.
    pub fn single_file(&self) -> Option<String> {
        self.files.iter().next().filter(|_| self.is_file).map(|(entry, _)| entry.path.to_string())
    }

    /// Adds it to `files`, as the file or the folder at `path`.
    pub fn add_to(&self, files: &mut FileSet, path: &Path) {
        let folder = path.parent().filter(|_| self.is_file).unwrap_or(path);
        files.graft(crate::tree::normalize(folder.as_os_str().as_bytes()), &self.files);
    }
}

struct Walk {
    excluded: GlobSet,
    files: FileSet,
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
            if !self.is_excluded(&path) && !is_lock(&place) && !place.join(cache_tag::NAME).exists()
            {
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
        self.files.insert(entry, Content::Disk(place.into()));
        Ok(())
    }

    fn embedded(&mut self, entry: &'static DirEntry<'static>, path: &[u8]) {
        if let Some(file) = entry.as_file() {
            self.files.insert_bytes(path, file.contents());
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
