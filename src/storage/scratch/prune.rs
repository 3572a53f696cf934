//! Measures the scratch space, and empties it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::{Scratch, remove_tree};
use crate::system::{atomic_file, host};

/// The store gives these back in seconds.
const CHEAP: [&str; 2] = ["images", "trees"];
/// These took a compile or a download.
const DEAR: [&str; 3] = ["builds", "failed", "indexes"];

impl Scratch {
    pub fn size(&self) -> u64 {
        size_of(self.all_boots())
    }

    fn all_boots(&self) -> &Path {
        atomic_file::folder_of(&self.root)
    }

    /// What earlier boots and killed commands have left.
    fn leftovers(&self) -> impl Iterator<Item = PathBuf> {
        let earlier_boots = paths_in(self.all_boots()).filter(|path| *path != self.root);
        earlier_boots
            .chain(paths_in(&self.root.join("work")).filter(|it| atomic_file::is_abandoned(it)))
    }

    pub(super) fn sweep(&self) {
        for leftover in self.leftovers() {
            // Another process may be removing it too.
            remove_tree(&leftover).ok();
        }
    }

    /// Removes what is cheap to make again, and the rest if it is older than `age`. Returns the bytes
    /// that this frees, or `None` if another command may be using the scratch space.
    pub fn prune(self, age: Duration, is_dry_run: bool) -> Result<Option<u64>> {
        let left_over: u64 = self.leftovers().map(|it| size_of(&it)).sum();
        if !is_dry_run {
            self.sweep();
        }
        if self.handle.try_lock().is_err() {
            return Ok(None);
        }
        let mut doomed: Vec<PathBuf> = Vec::new();
        for name in CHEAP.into_iter().chain(DEAR) {
            let paths = paths_in(&self.root.join(name));
            doomed.extend(paths.filter(|it| CHEAP.contains(&name) || host::age(it) >= Some(age)));
        }
        let freed =
            |doomed: &[PathBuf]| doomed.iter().map(|it| size_of(it)).sum::<u64>() + left_over;
        if is_dry_run {
            return Ok(Some(freed(&doomed)));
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
        let size = freed(&doomed);
        doomed.iter().try_for_each(|it| remove_tree(it))?;
        Ok(Some(size))
    }
}

/// Nothing, if the folder cannot be read.
fn paths_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let names = host::list(folder).unwrap_or_default();
    let folder = folder.to_owned();
    names.into_iter().map(move |name| folder.join(name))
}

fn size_of(path: &Path) -> u64 {
    total(path, &|file| file.blocks() * 512)
}

/// The sum over `path` and all below it, as far as that can be read.
pub(super) fn total(path: &Path, measure: &impl Fn(&Metadata) -> u64) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    let inner = found.is_dir().then(|| paths_in(path)).into_iter().flatten();
    measure(&found) + inner.map(|it| total(&it, measure)).sum::<u64>()
}
