//! Lists the store's files, and removes those that were used longest ago.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use super::{FOLDERS, Store, usage_journal};
use crate::base::digest::Digest;
use crate::system::{atomic_file, host};

/// What the collector locks.
const COLLECTOR: &str = "cache gc";

pub struct Item {
    pub folder: &'static str,
    pub path: PathBuf,
    pub size: u64,
    pub used: SystemTime,
    /// What a command claims it by.
    pub(super) digest: Digest,
    /// Whether a running command has.
    pub is_claimed: bool,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// Since the last use.
    pub age: Option<Duration>,
    pub size: Option<u64>,
}

impl Store {
    /// Every file, the longest unused first.
    pub fn items(&self) -> Result<Vec<Item>> {
        let mut last_uses = BTreeMap::new();
        let mut claimed = BTreeSet::new();
        for record in usage_journal::read(&self.root, true)? {
            for &digest in &record.digests {
                let last = last_uses.entry(digest).or_insert(record.time);
                *last = record.time.max(*last);
            }
            claimed.extend(record.digests.into_iter().filter(|_| record.is_running));
        }
        let mut items = Vec::new();
        for folder in FOLDERS {
            for name in atomic_file::list_finished(&self.root.join(folder))? {
                let path = self.root.join(folder).join(&name);
                // Another command may have moved it since.
                let Ok(file) = path.metadata() else { continue };
                let name = name.to_string_lossy();
                let written = file.modified()?;
                let digest = name.parse().unwrap_or_else(|_| Digest::of(&*name));
                let used = last_uses.get(&digest).map_or(written, |used| written.max(*used));
                let is_claimed = claimed.contains(&digest);
                items.push(Item { folder, path, size: file.len(), used, digest, is_claimed });
            }
        }
        items.retain(|item| item.digest != Digest::of(COLLECTOR));
        items.sort_by_key(|item| (item.used, Reverse(item.size)));
        Ok(items)
    }

    /// Removes `items`, but for those that a command has claimed meanwhile. Returns what it removed.
    pub fn remove(&self, items: Vec<Item>) -> Result<Vec<Item>> {
        let _one_collector = self.lock(Digest::of(COLLECTOR), || ());
        atomic_file::sweep(&self.root.join("partial"))?;
        let mut items = items.into_iter().peekable();
        let mut removed = Vec::new();
        while items.peek().is_some() {
            usage_journal::holding_claims(&self.root, |claimed| {
                let start = Instant::now();
                for item in items.by_ref().filter(|item| !claimed.contains(&item.digest)) {
                    host::remove_if_present(&item.path)?;
                    removed.push(item);
                    if start.elapsed() > usage_journal::ROUND {
                        break;
                    }
                }
                Ok(())
            })?;
        }
        self.forget_outdated_uses()?;
        Ok(removed)
    }

    fn forget_outdated_uses(&self) -> Result<()> {
        let last_uses: BTreeSet<_> = self.items()?.iter().map(|it| (it.digest, it.used)).collect();
        for record in usage_journal::read(&self.root, true)?.iter().filter(|it| !it.is_running) {
            if record.digests.iter().all(|&it| !last_uses.contains(&(it, record.time))) {
                host::remove_if_present(&record.path)?;
            }
        }
        Ok(())
    }
}

impl Limits {
    /// Those of `items`, the longest unused first, that must go for the rest to keep the limits.
    pub fn excess(self, items: Vec<Item>) -> Vec<Item> {
        let now = host::now();
        let mut total = items.iter().map(|it| it.size).sum::<u64>();
        let must_go = |item: &Item| {
            let age = now.duration_since(item.used).unwrap_or_default();
            let goes = !item.is_claimed
                && (self.age.is_some_and(|limit| age >= limit)
                    || self.size.is_some_and(|limit| total > limit));
            total -= if goes { item.size } else { 0 };
            goes
        };
        items.into_iter().filter(must_go).collect()
    }
}
