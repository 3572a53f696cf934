//! Which package each file came from, by the lists that dpkg, conda and pip keep.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

use bstr::ByteSlice;
use serde::Deserialize;

use super::Files;
use crate::base::image_path::{join, normalize, split};

#[derive(Default)]
pub struct PackageOwners {
    /// The description of each package, such as "wheel `torch`".
    packages: Vec<String>,
    /// The index of each file's package. The key is the hash of the path, since the paths themselves
    /// would take ten times the memory.
    by_path_hash: BTreeMap<u64, usize>,
}

#[derive(Deserialize)]
struct CondaRecord {
    name: String,
    files: Vec<String>,
}

impl PackageOwners {
    pub fn new(files: &Files) -> Self {
        let mut owners = Self::default();
        for (path, _) in files.tree.walk() {
            let (folder, name) = split(&path);
            let (parent, folder_name) = split(folder);
            if folder == "var/lib/dpkg/info"
                && let Some(stem) = name.strip_suffix(b".list")
            {
                let package = stem.split_str(":").next().unwrap_or_default();
                owners.add("Debian package", package, b"", files.read_or_empty(&path).lines());
            } else if folder_name == "conda-meta" && name.ends_with(b".json") {
                if let Ok(record) =
                    serde_json::from_slice::<CondaRecord>(&files.read_or_empty(&path))
                {
                    let paths = record.files.iter().map(String::as_bytes);
                    owners.add("conda package", record.name.as_bytes(), parent, paths);
                }
            } else if name == "RECORD" && folder_name.ends_with(b".dist-info") {
                let package = folder_name.split_str("-").next().unwrap_or_default();
                let record = files.read_or_empty(&path);
                let paths = record.lines().filter_map(|line| line.rsplitn_str(3, ",").nth(2));
                owners.add("wheel", package, parent, paths);
            }
        }
        owners
    }

    /// Adds a package whose `paths` are relative to `folder`. The first owner of a file wins, so a conda
    /// package beats the wheel inside it, whose record comes later in the tree.
    fn add<'a>(
        &mut self,
        kind: &str,
        name: &[u8],
        folder: &[u8],
        paths: impl Iterator<Item = &'a [u8]>,
    ) {
        let index = self.packages.len();
        for path in paths {
            self.by_path_hash.entry(hash(&normalize(&join(folder, path)))).or_insert(index);
        }
        self.packages.push(format!("{kind} `{}`", name.as_bstr()));
    }

    pub fn owner(&self, path: &[u8]) -> Option<&str> {
        let look_up = |path| self.by_path_hash.get(&hash(path));
        // Older packages list `/lib` and `/bin`, which are links into `/usr`.
        let index = look_up(path).or_else(|| look_up(path.strip_prefix(b"usr/")?))?;
        Some(&self.packages[*index])
    }
}

fn hash(path: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(path);
    hasher.finish()
}
