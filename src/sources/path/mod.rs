//! `path` sources: a file or a folder of the project's, or of the catalogue's.
//!
//! Only names, content, links and the executable bit count. So the digest is the same in every
//! checkout, under every umask.

mod build_inputs;
mod selection;

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use bstr::ByteSlice;
use bytesize::ByteSize;
use include_dir::DirEntry;

pub use selection::{Listing, git_in};

use super::file_set::{Content, FileSet};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::image_path::join;
use crate::format::tree::{Entry, Kind};
use crate::recipe::spec::{FileSelection, Location, Source};
use crate::system::project;
use build_inputs::Part;
use selection::Selector;

pub struct PathSource {
    /// A source that is one file has that file's name.
    pub files: FileSet,
    is_file: bool,
}

impl PathSource {
    pub fn read(source: &Source, location: &Location, selection: &FileSelection) -> Result<Self> {
        let selector = Selector::new(source, selection)?;
        let mut files = FileSet::default();
        let name = location.path().file_name().unwrap_or_default().as_bytes();
        let is_file = match location {
            Location::Disk(file) if file.is_file() => {
                add(&mut files, &fs_err::canonicalize(file)?, name)?;
                true
            }
            Location::Disk(folder) if folder.is_dir() => {
                let listing = selector.list(folder)?;
                selection
                    .max_size
                    .map_or(Ok(()), |limit| refuse_data(&listing, &selector, limit))?;
                for (path, place) in &listing {
                    let skeleton = selection.skeleton.as_ref().filter(|_| !selector.includes(path));
                    match skeleton.map_or(Part::Whole, |skeleton| {
                        build_inputs::part(skeleton, path, place, &listing)
                    }) {
                        Part::Whole => add(&mut files, place, path)?,
                        Part::Stub => files.insert_bytes(path, build_inputs::STUB),
                        Part::Absent => {}
                    }
                }
                false
            }
            Location::Catalogue(path) if let Some(entry) = project::in_catalogue(path) => {
                let is_file = entry.as_file().is_some();
                add_embedded(&mut files, &selector, entry, if is_file { name } else { b"" });
                is_file
            }
            _ => bail!(
                source
                    .error(format!("there is no file or folder at `{location}`"))
                    .hint("a relative path counts from the file that holds it")
            ),
        };
        Ok(Self { files, is_file })
    }

    /// The files that it would have of `folder`, were it no skeleton. None of them is read.
    pub fn list(source: &Source, folder: &Path, selection: &FileSelection) -> Result<Listing> {
        Selector::new(source, selection)?.list(folder)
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
        files.graft(crate::base::image_path::normalize(folder.as_os_str().as_bytes()), &self.files);
    }
}

fn refuse_data(listing: &Listing, selector: &Selector, limit: u64) -> Result<()> {
    let mut sizes = BTreeMap::<_, u64>::new();
    for (path, place) in listing.iter().filter(|(path, _)| !selector.includes(path)) {
        *sizes.entry(path.split_str("/").next().unwrap_or_default().as_bstr()).or_default() +=
            fs_err::symlink_metadata(place)?.len();
    }
    let total: u64 = sizes.values().sum();
    match sizes.into_iter().max_by_key(|(_, size)| *size) {
        Some((largest, size)) if total > limit => bail!(
            Diagnostic::bad_input(format!(
                "the project's folder holds {}, of which `{largest}` is {}, and an image takes at most {} of it",
                ByteSize(total).display().si(), ByteSize(size).display().si(), ByteSize(limit).display().si()
            ))
            .hint(format!("list `{largest}` in `.gitignore`, and bind it when the image runs"))
            .hint(format!("or, to ship it, add to the spec: override.project.sources.code.include = [\"{largest}\"]"))
        ),
        _ => Ok(()),
    }
}

fn add(files: &mut FileSet, place: &Path, path: &[u8]) -> Result<()> {
    let found = fs_err::symlink_metadata(place)?;
    let entry = if found.is_symlink() {
        let target = fs_err::read_link(place)?;
        Entry::new(path, 0o777, Kind::Symlink(target.as_os_str().as_bytes().into()))
    } else {
        let (digest, size) = Digest::of_reader(fs_err::File::open(place)?)?;
        let mode = if found.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
        Entry::new(path, mode, Kind::File { size, digest })
    };
    files.insert(entry, Content::Disk(place.into()));
    Ok(())
}

fn add_embedded(
    files: &mut FileSet,
    selector: &Selector,
    entry: &'static DirEntry<'static>,
    path: &[u8],
) {
    if let Some(file) = entry.as_file() {
        files.insert_bytes(path, file.contents());
    }
    for child in entry.children() {
        let path = join(path, child.path().file_name().unwrap_or_default().as_bytes());
        if !selector.excludes(&path) {
            add_embedded(files, selector, child, &path);
        }
    }
}
