//! Remembers which files have matched their digest, so that they need not be hashed at each use.
//!
//! `verified/HEX` holds a file's inode, size and times from when it was last hashed. Any write changes
//! the ctime, even one that restores the mtime. A failing disk changes neither, so a record says only
//! that a file is worth reading. Whoever reads it still checks a checksum, or asks for a new hash.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::Store;
use crate::base::digest::Digest;
use crate::base::parallel::lock;

pub(super) const FOLDER: &str = "verified";

/// What is enough to show that a file matches its digest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Evidence {
    /// An earlier command may have hashed it.
    Record,
    /// This command has hashed it.
    Hash,
}

/// What this command has found out, so that it hashes no file twice even if it can write no record.
#[derive(Default)]
pub(super) struct Verdicts {
    /// A file's lock is held while it is hashed.
    by_record: Mutex<BTreeMap<Digest, Arc<Mutex<Option<Verdict>>>>>,
    distrusts_records: AtomicBool,
    warnings: Mutex<Vec<String>>,
}

struct Verdict {
    stamp: String,
    is_intact: bool,
    evidence: Evidence,
}

impl Verdicts {
    fn slot(&self, record: Digest) -> Arc<Mutex<Option<Verdict>>> {
        lock(&self.by_record).entry(record).or_default().clone()
    }
}

/// The device is left out, since each node of a cluster has its own number for it.
fn stamp(file: &Metadata) -> String {
    let modified = format!("{}.{:09}", file.mtime(), file.mtime_nsec());
    format!("{} {} {modified} {}.{:09}\n", file.ino(), file.len(), file.ctime(), file.ctime_nsec())
}

impl Store {
    /// From now on, a file counts as intact only if this command has hashed it.
    pub fn distrust_records(&self) {
        self.verdicts.distrusts_records.store(true, Ordering::Relaxed);
    }

    pub fn distrusts_records(&self) -> bool {
        self.verdicts.distrusts_records.load(Ordering::Relaxed)
    }

    /// Returns a line for each damaged file that was found since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut *lock(&self.verdicts.warnings))
    }

    /// Whether the file at `path` matches `digest`. It is hashed unless there is `evidence` already.
    pub(super) fn matches(
        &self,
        path: &Path,
        file: &Metadata,
        digest: Digest,
        evidence: Evidence,
    ) -> bool {
        let record = self.record_name(path, file, digest);
        let stamp = stamp(file);
        let slot = self.verdicts.slot(record);
        let mut verdict = lock(&slot);
        if let Some(is_intact) = self.recall(record, &stamp, evidence, &mut verdict) {
            return is_intact;
        }
        let fault = match std::fs::File::open(path).and_then(Digest::from_reader) {
            Ok((found, _)) => (found != digest).then(|| "is damaged".to_owned()),
            Err(error) => Some(format!("cannot be read: {error}")),
        };
        let is_intact = fault.is_none();
        self.write_record(record, if is_intact { &stamp } else { "" });
        let warning = fault.map(|fault| format!("`{}` {fault}", path.display()));
        lock(&self.verdicts.warnings).extend(warning);
        *verdict = Some(Verdict { stamp, is_intact, evidence: Evidence::Hash });
        is_intact
    }

    /// Whether [`Self::has_blob`] would have to hash this blob.
    pub(super) fn lacks_record(&self, digest: Digest, blob: &Metadata) -> bool {
        let slot = self.verdicts.slot(digest);
        self.recall(digest, &stamp(blob), Evidence::Record, &mut lock(&slot)).is_none()
    }

    /// Records that the file at `path`, which the caller has just hashed or written, matches `digest`.
    pub(super) fn record_intact(&self, path: &Path, file: &Metadata, digest: Digest) {
        let record = self.record_name(path, file, digest);
        let stamp = stamp(file);
        self.write_record(record, &stamp);
        let verdict = Verdict { stamp, is_intact: true, evidence: Evidence::Hash };
        *lock(&self.verdicts.slot(record)) = Some(verdict);
    }

    /// Each copy of a blob outside the store has a record of its own.
    fn record_name(&self, path: &Path, file: &Metadata, digest: Digest) -> Digest {
        if path == self.blob_path(digest) {
            digest
        } else {
            Digest::from_value(&(digest, file.ino()))
        }
    }

    /// Whether the file with this stamp is intact, if that is known well enough.
    fn recall(
        &self,
        record: Digest,
        stamp: &str,
        evidence: Evidence,
        verdict: &mut Option<Verdict>,
    ) -> Option<bool> {
        let accepts_record = evidence == Evidence::Record && !self.distrusts_records();
        if let Some(known) = verdict.as_ref().filter(|known| known.stamp == stamp) {
            return (accepts_record || known.evidence == Evidence::Hash).then_some(known.is_intact);
        }
        let is_recorded = accepts_record
            && std::fs::read(self.path(FOLDER, record)).is_ok_and(|old| old == stamp.as_bytes());
        is_recorded.then(|| {
            *verdict = Some(Verdict { stamp: stamp.into(), is_intact: true, evidence });
            true
        })
    }

    /// A record that is lost, torn or cannot be written costs only a hash. So it is not synced.
    fn write_record(&self, record: Digest, stamp: &str) {
        let write = || -> io::Result<()> {
            let file = self.group.open(&self.path(FOLDER, record))?;
            file.write_all_at(stamp.as_bytes(), 0)?;
            file.set_len(stamp.len() as u64)
        };
        write().ok();
    }
}
