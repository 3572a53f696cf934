//! A set of files that has a digest, and that can be copied with fixed modes and times.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bstr::BString;

use crate::base::digest::{Digest, Hashing};
use crate::base::image_path::join;
use crate::format::tree::{EPOCH, Entry, Kind};
use crate::storage::scratch::{make_folder, path_in, set_meta, set_time};

/// Where a file's bytes are.
#[derive(Clone)]
pub enum Content {
    Disk(PathBuf),
    Memory(Vec<u8>),
}

impl Content {
    pub fn open(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Disk(path) => Box::new(fs_err::File::open(path)?),
            Self::Memory(bytes) => Box::new(bytes.as_slice()),
        })
    }
}

/// Files and symbolic links, by path. The folders are implied by those paths.
#[derive(Clone, Default)]
pub struct FileSet(BTreeMap<BString, (Entry, Content)>);

impl FileSet {
    pub fn insert(&mut self, entry: Entry, content: Content) {
        self.0.insert(entry.path.clone(), (entry, content));
    }

    pub fn insert_bytes(&mut self, path: impl AsRef<[u8]>, bytes: impl Into<Vec<u8>>) {
        let bytes = bytes.into();
        self.insert(Entry::file(path.as_ref(), 0o644, &bytes), Content::Memory(bytes));
    }

    /// Adds the files of `other` inside `folder`.
    pub fn insert_under(&mut self, folder: impl AsRef<[u8]>, other: &Self) {
        for (entry, content) in other.iter().cloned() {
            self.insert(Entry { path: join(folder.as_ref(), &entry.path), ..entry }, content);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Entry, Content)> {
        self.0.values()
    }

    pub fn digest(&self) -> Digest {
        let entries = self.iter().map(|(entry, _)| match &entry.kind {
            Kind::File { digest, .. } => (&entry.path, entry.meta.mode, *digest),
            Kind::Symlink(target) => (&entry.path, 0, Digest::from_content(target)),
            other => unreachable!("a file set has no {other:?}"),
        });
        Digest::from_value(&entries.collect::<Vec<_>>())
    }

    pub fn size(&self) -> u64 {
        self.iter().map(|(entry, _)| entry.size()).sum()
    }

    /// Copies the files into the new folder `root`.
    pub fn copy_to(&self, root: &Path) -> Result<()> {
        let mut folders = BTreeSet::from([root.to_owned()]);
        let mut links = Vec::new();
        for (entry, content) in self.iter() {
            let destination = path_in(root, &entry.path);
            folders.extend(
                destination
                    .ancestors()
                    .skip(1)
                    .take_while(|folder| *folder != root)
                    .map(Path::to_owned),
            );
            fs_err::create_dir_all(destination.with_file_name(""))?;
            if let Kind::Symlink(target) = &entry.kind {
                links.push((target, destination));
                continue;
            }
            let mut copy = Hashing::new(fs_err::File::create(&destination)?);
            io::copy(&mut content.open()?, &mut copy)?;
            let (digest, size) = copy.digest_and_size();
            ensure!(
                entry.kind == Kind::File { size, digest },
                "`{}` changed while it was read",
                entry.path
            );
            set_meta(&destination, entry.meta)?;
        }
        // Links are made last, so that no file is written through one.
        for (target, destination) in links {
            fs_err::os::unix::fs::symlink(OsStr::from_bytes(target), &destination)?;
            set_time(&destination, EPOCH)?;
        }
        Ok(folders.iter().rev().try_for_each(|folder| make_folder(folder, 0o755))?)
    }
}
