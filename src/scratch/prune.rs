//! Measures the scratch space, and empties it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::{Scratch, remove_tree};
use crate::host;

/// The store gives these back in seconds.
const CHEAP: [&str; 2] = ["images", "trees"];
/// These took a compile or a download.
const DEAR: [&str; 3] = ["builds", "failed", "indexes"];

impl Scratch {
    pub fn size(&self) -> u64 {
        size_of(&self.root)
    }

    /// Removes what is cheap to make again, and the rest if it is older than `age`. Returns the bytes
    /// that this frees, or `None` if another command may be using the scratch space.
    pub fn prune(self, age: Duration, is_dry_run: bool) -> Result<Option<u64>> {
        if self.handle.try_lock().is_err() {
            return Ok(None);
        }
        let mut doomed: Vec<PathBuf> = Vec::new();
        for name in CHEAP.into_iter().chain(DEAR) {
            let folder = self.root.join(name);
            let paths = host::list(&folder)?.into_iter().map(|it| folder.join(it));
            doomed.extend(paths.filter(|it| CHEAP.contains(&name) || host::age(it) >= Some(age)));
        }
        if is_dry_run {
            return Ok(Some(doomed.iter().map(|it| size_of(it)).sum()));
        }
        // Moved aside first, so that no build waits for the removal, or finds half a folder.
        // A full disk has no room for that.
        let bin = self.work().ok();
        if let Some(bin) = &bin {
            for (number, path) in doomed.iter_mut().enumerate() {
                let aside = bin.path.join(number.to_string());
                fs_err::rename(&*path, &aside)?;
                *path = aside;
            }
            self.handle.unlock()?;
        }
        let size = doomed.iter().map(|it| size_of(it)).sum();
        doomed.iter().try_for_each(|it| remove_tree(it))?;
        Ok(Some(size))
    }
}

fn size_of(path: &Path) -> u64 {
    total(path, &|file| file.blocks() * 512)
}

/// The sum over `path` and all below it, as far as that can be read.
pub(super) fn total(path: &Path, measure: &impl Fn(&Metadata) -> u64) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    let names = found.is_dir().then(|| host::list(path).ok()).flatten().unwrap_or_default();
    measure(&found) + names.iter().map(|name| total(&path.join(name), measure)).sum::<u64>()
}
