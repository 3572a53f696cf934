//! Named files in a folder or in a tar archive. An archive is read in place, never unpacked.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bstr::BString;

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
        let unreadable =
            || Diagnostic::bad_input(format!("cannot read `{}` as a tar archive", path.display()));
        let mut file = BufReader::new(fs_err::File::open(path).with_context(unreadable)?);
        let mut copy = None;
        if is_compressed(file.fill_buf().with_context(unreadable)?) {
            io::copy(&mut decompress(file)?, copy.insert(store.create_file()?))
                .context("cannot decompress the archive")?;
        }
        let path = copy.as_ref().map_or_else(|| path.into(), AtomicFile::path);
        Ok(Self { members: Some(list(&path).with_context(unreadable)?), path, _copy: copy })
    }

    pub fn has(&self, name: &str) -> bool {
        match &self.members {
            Some(members) => members.contains_key(name.as_bytes()),
            None => self.path.join(name).is_file(),
        }
    }

    /// The path of the file `name`. A file in an archive has none.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.members.is_none().then(|| self.path.join(name))
    }

    /// What messages call the file `name`: its path, or its name in the archive.
    pub fn describe(&self, name: &str) -> String {
        self.path(name).map_or_else(|| name.into(), |path| path.display().to_string())
    }

    /// Gives a file of an archive another name.
    pub fn alias(&mut self, name: &str, alias: &str) {
        if let Some(members) = &mut self.members
            && let Some(&range) = members.get(&normalize(name.as_bytes()))
        {
            members.insert(alias.into(), range);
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
                links.push((normalize(&join(split(&name).0, &target)), name));
            }
            Some(target) if kind.is_hard_link() => links.push((normalize(&target), name)),
            _ if kind.is_file() => {
                members.insert(name, (entry.raw_file_position(), entry.size()));
            }
            _ => {}
        }
    }
    // Where an image has a blob twice, Docker writes the second as a link.
    for (target, name) in links {
        if let Some(&range) = members.get(&target) {
            members.insert(name, range);
        }
    }
    Ok(members)
}
