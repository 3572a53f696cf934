//! Named files in a folder or in a tar archive. An archive is read in place, never unpacked.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bstr::{BString, ByteSlice};

use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::{join, normalize, split};
use crate::format::compression::{decompress, is_compressed};
use crate::format::oci::{MAX_JSON_SIZE, check_json_size};
use crate::storage::store::Store;
use crate::system::atomic_file::AtomicFile;

pub struct FolderOrTar {
    path: PathBuf,
    /// An archive's files, by offset and size.
    members: Option<BTreeMap<BString, (u64, u64)>>,
    /// A compressed archive cannot be read in place, so a plain copy is kept while it is open.
    _copy: Option<AtomicFile>,
}

impl FolderOrTar {
    pub fn folder(path: &Path) -> Self {
        Self { path: path.into(), members: None, _copy: None }
    }

    pub fn archive(store: &Store, path: &Path) -> Result<Self> {
        let is_bad =
            || Diagnostic::bad_input(format!("cannot read `{}` as a tar archive", path.display()));
        let mut file = BufReader::new(fs_err::File::open(path).with_context(is_bad)?);
        let mut copy = None;
        if is_compressed(file.fill_buf().with_context(is_bad)?) {
            io::copy(&mut decompress(file)?, copy.insert(store.draft()?))
                .context("cannot decompress the archive")?;
        }
        let path = copy.as_ref().map_or_else(|| path.into(), AtomicFile::path);
        Ok(Self { members: Some(list(&path).with_context(is_bad)?), path, _copy: copy })
    }

    pub fn has(&self, name: &str) -> bool {
        self.members
            .as_ref()
            .map_or_else(|| self.path.join(name).is_file(), |it| it.contains_key(name.as_bytes()))
    }

    /// Its own path, if it is a file in a folder.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.members.is_none().then(|| self.path.join(name))
    }

    /// Gives a file of an archive another name.
    pub fn alias(&mut self, name: &str, alias: &str) {
        if let Some(members) = &mut self.members {
            members.extend(
                members.get(&normalize(name.as_bytes())).map(|place| (alias.into(), *place)),
            );
        }
    }

    /// The reader's limit is the file's size.
    pub fn open(&self, name: &str) -> Result<io::Take<fs_err::File>> {
        let Some(members) = &self.members else {
            let file = fs_err::File::open(self.path.join(name))?;
            let size = file.metadata()?.len();
            return Ok(file.take(size));
        };
        let &(offset, size) = members.get(&normalize(name.as_bytes())).with_context(|| {
            Diagnostic::bad_input(format!("the archive has no `{name}`"))
                .hint("check that it is whole, and of the kind that the reference says")
        })?;
        let mut file = fs_err::File::open(&self.path)?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(file.take(size))
    }

    pub fn read_json(&self, name: &str) -> Result<Vec<u8>> {
        let file = self.open(name)?;
        let mut json = Vec::new();
        check_json_size(file.limit())?;
        file.take(MAX_JSON_SIZE).read_to_end(&mut json)?;
        Ok(json)
    }
}

fn list(archive: &Path) -> Result<BTreeMap<BString, (u64, u64)>> {
    let mut members = BTreeMap::new();
    let mut links = Vec::new();
    for entry in tar::Archive::new(fs_err::File::open(archive)?).entries_with_seek()? {
        let entry = entry?;
        let name = normalize(&entry.path_bytes());
        let kind = entry.header().entry_type();
        match entry.link_name_bytes() {
            Some(target) if kind.is_symlink() => {
                links.push((normalize(&join(split(&name).0, &target)), name))
            }
            Some(target) if kind.is_hard_link() => links.push((normalize(&target), name)),
            _ if kind.is_file() => {
                members.insert(name, (entry.raw_file_position(), entry.size()));
            }
            _ => {}
        }
    }
    // Docker writes a layer that an image has twice as a link.
    for (target, name) in links {
        members.extend(members.get(target.as_bstr()).map(|place| (name, *place)));
    }
    Ok(members)
}
