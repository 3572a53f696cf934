//! Measures the scratch space, and empties it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;

use super::{Scratch, remove_tree};
use crate::system::{atomic_file, host};

/// These folders are remade from the store in seconds.
const CHEAP: [&str; 2] = ["images", "trees"];
/// These folders took a compile or a download.
const EXPENSIVE: [&str; 3] = ["builds", "failed", "indexes"];

impl Scratch {
    pub fn size(&self) -> u64 {
        disk_usage(self.all_boots())
    }

    fn all_boots(&self) -> &Path {
        atomic_file::parent_folder(&self.root)
    }

    /// Lists what earlier boots and killed commands have left.
    fn leftovers(&self) -> impl Iterator<Item = PathBuf> {
        let earlier_boots = paths_in(self.all_boots()).filter(|path| *path != self.root);
        earlier_boots
            .chain(paths_in(&self.root.join("work")).filter(|path| atomic_file::is_abandoned(path)))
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
        let leftover_size: u64 = self.leftovers().map(|path| disk_usage(&path)).sum();
        if !is_dry_run {
            self.sweep();
        }
        if self.handle.try_lock().is_err() {
            return Ok(None);
        }
        let mut to_remove: Vec<PathBuf> = Vec::new();
        for name in CHEAP.into_iter().chain(EXPENSIVE) {
            let paths = paths_in(&self.root.join(name));
            to_remove
                .extend(paths.filter(|path| CHEAP.contains(&name) || host::age(path) >= Some(age)));
        }
        let freed = |paths: &[PathBuf]| {
            paths.iter().map(|path| disk_usage(path)).sum::<u64>() + leftover_size
        };
        if is_dry_run {
            return Ok(Some(freed(&to_remove)));
        }
        // The folders are moved aside first, so that no build waits for the removal, or finds half a folder.
        // A full disk has no room for that.
        let trash = self.work_folder().ok();
        if let Some(trash) = &trash {
            for (number, path) in to_remove.iter_mut().enumerate() {
                let aside = trash.path.join(number.to_string());
                fs_err::rename(&*path, &aside)?;
                *path = aside;
            }
            self.handle.unlock()?;
        }
        let size = freed(&to_remove);
        for path in &to_remove {
            remove_tree(path)?;
        }
        Ok(Some(size))
    }
}

/// Lists a folder. One that cannot be read counts as empty.
fn paths_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let names = host::list(folder).unwrap_or_default();
    let folder = folder.to_owned();
    names.into_iter().map(move |name| folder.join(name))
}

fn disk_usage(path: &Path) -> u64 {
    total(path, &|file| file.blocks() * 512)
}

/// Sums `measure` over `path` and all below it, as far as that can be read.
pub(super) fn total(path: &Path, measure: &impl Fn(&Metadata) -> u64) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else { return 0 };
    let mut sum = measure(&metadata);
    if metadata.is_dir() {
        sum += paths_in(path).map(|child| total(&child, measure)).sum::<u64>();
    }
    sum
}
