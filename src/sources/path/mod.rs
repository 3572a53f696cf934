//! `path` sources: a file or a folder in the project or in the catalogue.
//!
//! Only names, content, links and the executable bit count. So the digest is the same in every
//! checkout, under every umask.

mod build_inputs;
mod ignore_rules;
mod line_ends;
pub mod own_output;
mod selection;
mod withheld;

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use bstr::{BString, ByteSlice};
use bytesize::ByteSize;
use include_dir::DirEntry;

pub use selection::{Listing, git_output};

use super::file_set::{Content, FileSet};
use super::missing_content::{MissingContent, short_list};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::image_path::{is_inside, join, normalize};
use crate::format::tree::{Entry, Kind};
use crate::recipe::spec::{FileSelection, Location, Source};
use crate::system::project;
use build_inputs::Inclusion;
use selection::Selector;
use withheld::Withheld;

pub struct PathSource {
    /// If the source is one file, this has that file under its own name.
    pub files: FileSet,
    is_file: bool,
    withheld: BTreeMap<BString, Withheld>,
}

impl PathSource {
    pub fn read(source: &Source, location: &Location, selection: &FileSelection) -> Result<Self> {
        let selector = Selector::new(source, selection)?;
        let mut files = FileSet::default();
        let mut withheld = BTreeMap::new();
        let name = location.path().file_name().unwrap_or_default().as_bytes();
        let is_file = match location {
            Location::Disk(file) if file.is_file() => {
                add_from_disk(&mut files, &fs_err::canonicalize(file)?, name, selection)?;
                true
            }
            Location::Disk(folder) if folder.is_dir() => {
                let listing;
                (listing, withheld) = selector.list(folder)?;
                if let Some(limit) = selection.max_size {
                    check_size(&listing, &selector, limit)?;
                }
                for (path, disk_path) in &listing {
                    let inclusion = match &selection.stub_rules {
                        Some(stub_rules) if !selector.includes(path) => {
                            build_inputs::inclusion(stub_rules, path, disk_path, &listing)
                        }
                        _ => Inclusion::Whole,
                    };
                    match inclusion {
                        Inclusion::Whole => add_from_disk(&mut files, disk_path, path, selection)?,
                        Inclusion::Stub => files.insert_bytes(path, build_inputs::STUB),
                        Inclusion::Absent => {}
                    }
                }
                false
            }
            Location::Catalogue(path) if let Some(entry) = project::catalogue_entry(path) => {
                let is_file = entry.as_file().is_some();
                add_from_catalogue(&mut files, &selector, entry, if is_file { name } else { b"" });
                is_file
            }
            _ => bail!(
                source
                    .error(format!("there is no file or folder at `{location}`"))
                    .hint("a relative path counts from the file that holds it")
            ),
        };
        Ok(Self { files, is_file, withheld })
    }

    /// Lists the selected files of `folder` without reading them. `selection.skeleton` is ignored.
    pub fn list(source: &Source, folder: &Path, selection: &FileSelection) -> Result<Listing> {
        let (listing, _) = Selector::new(source, selection)?.list(folder)?;
        Ok(listing)
    }

    /// Names what the script of the source `name` may expect, and will not get. Images in the
    /// folder `out` are the results of earlier builds, which nobody misses.
    pub fn warnings(&self, name: &str, out: &str) -> Result<Vec<String>> {
        let mut missing = MissingContent::default();
        for (entry, content) in self.files.iter() {
            if let Kind::Symlink(target) = &entry.kind {
                missing.check_link(&entry.path, target);
            } else if MissingContent::may_be_pointer(entry.size()) {
                let mut bytes = Vec::new();
                content.open()?.read_to_end(&mut bytes)?;
                missing.check_file(&entry.path, &bytes);
            }
        }
        let mut warnings = missing.warnings(name);
        for (kind, what) in [
            (Withheld::Credentials, "files for credentials"),
            (Withheld::Image, "images and bundles"),
            (Withheld::PersonalRule, "files that only your own git settings ignore"),
        ] {
            let paths = self.withheld.iter().filter(|(_, why)| **why == kind).map(|(path, _)| path);
            let paths: Vec<_> = paths
                .filter(|path| kind != Withheld::Image || !is_inside(path, out.as_bytes()))
                .cloned()
                .collect();
            if !paths.is_empty() {
                warnings.push(format!(
                    "the source `{name}` leaves out {what}: {}; list each under `include` to take \
                     it, or else in `.gitignore` or under `exclude`",
                    short_list(&paths)
                ));
            }
        }
        Ok(warnings)
    }

    pub fn digest(&self) -> Digest {
        Digest::from_value(&(self.is_file, self.files.digest()))
    }

    /// Returns the file's name, if the source is one file and not a folder.
    pub fn single_file_name(&self) -> Option<String> {
        let (entry, _) = self.files.iter().next()?;
        self.is_file.then(|| entry.path.to_string())
    }

    /// Adds the source to `files`, as the file or the folder at `path`.
    pub fn add_to(&self, files: &mut FileSet, path: &Path) {
        let folder = if self.is_file { path.parent().unwrap_or(path) } else { path };
        files.insert_under(normalize(folder.as_os_str().as_bytes()), &self.files);
    }
}

/// Fails if the files add up to more than `limit` bytes, which usually means that data is among
/// them. Files that `include` names do not count.
fn check_size(listing: &Listing, selector: &Selector, limit: u64) -> Result<()> {
    let mut sizes = BTreeMap::<_, u64>::new();
    for (path, disk_path) in listing.iter().filter(|(path, _)| !selector.includes(path)) {
        let top_level = path.split_str("/").next().unwrap_or_default().as_bstr();
        *sizes.entry(top_level).or_default() += fs_err::symlink_metadata(disk_path)?.len();
    }
    let total: u64 = sizes.values().sum();
    let largest = sizes.into_iter().max_by_key(|(_, size)| *size);
    let Some((largest, size)) = largest.filter(|_| total > limit) else { return Ok(()) };
    let [total, size, limit] = [total, size, limit].map(|bytes| ByteSize(bytes).display().si());
    bail!(
        Diagnostic::bad_input(format!(
            "the project's folder holds {total}, of which `{largest}` is {size}, \
             and an image takes at most {limit} of it"
        ))
        .hint(format!("list `{largest}` in `.gitignore`, and bind it when the image runs"))
        .hint(format!(
            "or, to ship it, add to the spec: \
             override.project.sources.code.include = [\"{largest}\"]"
        ))
    )
}

fn add_from_disk(
    files: &mut FileSet,
    disk_path: &Path,
    path: &[u8],
    selection: &FileSelection,
) -> Result<()> {
    let metadata = fs_err::symlink_metadata(disk_path)?;
    let entry = if metadata.is_symlink() {
        let target = fs_err::read_link(disk_path)?;
        Entry::new(path, 0o777, Kind::Symlink(target.as_os_str().as_bytes().into()))
    } else {
        let mode = if metadata.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
        if !selection.is_copy
            && let Some(script) = line_ends::converted_script(disk_path, mode == 0o755)?
        {
            files.insert(Entry::file(path, mode, &script), Content::Memory(script));
            return Ok(());
        }
        let (digest, size) = Digest::from_reader(fs_err::File::open(disk_path)?)?;
        Entry::new(path, mode, Kind::File { size, digest })
    };
    files.insert(entry, Content::Disk(disk_path.into()));
    Ok(())
}

fn add_from_catalogue(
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
            add_from_catalogue(files, selector, child, &path);
        }
    }
}
