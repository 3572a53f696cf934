//! Which package each file came from, by the lists that dpkg, conda and pip keep.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

use bstr::ByteSlice;
use serde::Deserialize;

use crate::base::image_path::{join, normalize, split};
use crate::image::Files;

#[derive(Default)]
pub struct Owners {
    /// Such as "wheel `torch`".
    packages: Vec<String>,
    /// By the hash of the path: the paths themselves would take ten times the memory.
    files: BTreeMap<u64, usize>,
}

#[derive(Deserialize)]
struct CondaRecord {
    name: String,
    files: Vec<String>,
}

impl Owners {
    pub fn of(subject: &Files) -> Self {
        let mut owners = Self::default();
        for (path, _) in subject.tree.walk() {
            let (folder, name) = split(&path);
            let (parent, folder_name) = split(folder);
            if let Some(package) =
                name.strip_suffix(b".list").filter(|_| folder == "var/lib/dpkg/info")
            {
                let package = package.split_str(":").next().unwrap_or_default();
                owners.add("Debian package", package, b"", subject.text(&path).lines());
            } else if folder_name == "conda-meta" && name.ends_with(b".json") {
                if let Ok(CondaRecord { name, files }) =
                    serde_json::from_slice(&subject.text(&path))
                {
                    owners.add(
                        "conda package",
                        name.as_bytes(),
                        parent,
                        files.iter().map(String::as_bytes),
                    );
                }
            } else if name == "RECORD" && folder_name.ends_with(b".dist-info") {
                let package = folder_name.split_str("-").next();
                let record = subject.text(&path);
                let files = record.lines().filter_map(|line| line.rsplitn_str(3, ",").nth(2));
                owners.add("wheel", package.unwrap_or_default(), parent, files);
            }
        }
        owners
    }

    /// conda's record comes before the wheel's that lies in its package, and so it stands.
    fn add<'a>(
        &mut self,
        kind: &str,
        name: &[u8],
        folder: &[u8],
        files: impl Iterator<Item = &'a [u8]>,
    ) {
        for file in files {
            self.files.entry(hash(&normalize(&join(folder, file)))).or_insert(self.packages.len());
        }
        self.packages.push(format!("{kind} `{}`", name.as_bstr()));
    }

    pub fn of_file(&self, path: &[u8]) -> Option<&str> {
        // Older packages list `/lib` and `/bin`, which are links into `/usr`.
        let unmerged = || self.files.get(&hash(path.strip_prefix(b"usr/")?));
        Some(&self.packages[*self.files.get(&hash(path)).or_else(unmerged)?])
    }
}

fn hash(path: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(path);
    hasher.finish()
}
