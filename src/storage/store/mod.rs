//! The store: few, large, immutable files, named by content.
//!
//! ```text
//! v1/blobs/HEX      downloads and image blobs, by SHA-256
//! v1/verified/HEX   a blob -> its inode, size and times when it last matched its digest; may be lost
//! v1/results/HEX    a step's key -> the blobs of its output
//! v1/indexes/HEX    a blob -> its entries and members, or what `check` found in it; can be remade
//! v1/notes/HEX      what earlier runs did; may be lost
//! v1/logs/          the steps' output
//! v1/partial/       what is being written
//! v1/uses/          which files each command used, for `cache gc`
//! v1/locks/         empty files that keep two builders from doing the same work
//! ```
//!
//! Correctness rests on write, sync, rename. Locks only save work: cluster file systems may lack them.

mod blobs;
mod checksum;
mod file_locks;
mod gc;
mod group_sharing;
mod hash_records;
mod integrity;
mod linked_blobs;
mod notes;
mod partial_downloads;
mod step_logs;
mod step_results;
mod usage_journal;
mod verified_blobs;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};

pub use gc::{GcLimits, StoredFile};
pub use step_results::Output;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::blob::{BlobStack, IndexedBlob};
use crate::system::atomic_file::{self, AtomicFile};
use group_sharing::Group;
use hash_records::Verdicts;
use usage_journal::Journal;

const FORMAT: &str = "v1";
/// The folders that hold stored files.
pub const FOLDERS: [&str; 8] =
    ["blobs", "indexes", "locks", "logs", "notes", "partial", "results", hash_records::FOLDER];

pub struct Store {
    root: PathBuf,
    group: Group,
    journal: Option<Journal>,
    is_read_only: bool,
    verdicts: Verdicts,
    blob_cache: Mutex<BTreeMap<Digest, Arc<IndexedBlob>>>,
    /// Only one blob is hashed at a time.
    hashing_lock: Mutex<()>,
    /// A build asks for ever taller stacks of the same blobs, so the tallest one is extended.
    tallest_stack: Mutex<Option<BlobStack>>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let store = Self { is_read_only: false, ..Self::open_read_only(folder) };
        let folders = FOLDERS.map(|name| store.root.join(name));
        for folder in [&store.root].into_iter().chain(&folders) {
            let made = store.group.make_folder(folder);
            // An earlier release's store lacks this folder, and may be one that cannot be written.
            if !folder.ends_with(hash_records::FOLDER) {
                made.with_context(|| {
                    Diagnostic::failure("cannot open the store")
                        .hint("set `IMGBUILD_STORE` to a folder that you can write to")
                })?;
            }
        }
        atomic_file::remove_stale_temp_files(&store.root.join("partial"))?;
        crate::system::cachedir_tag::create_in(&store.root)?;
        Ok(store.with_usage_journal())
    }

    /// Records for `cache gc` which files this command uses, if the store exists and can be written.
    pub fn with_usage_journal(mut self) -> Self {
        if self.root.is_dir() {
            self.journal = Journal::start(&self.root, self.group).ok();
        }
        self
    }

    /// Opens a store without creating anything. It may be another user's, or not exist at all.
    ///
    /// Its [`Self::has_blob`] compares only sizes, since every rank of a job would repeat a hash that
    /// it cannot record. Blobs are still checked as they are read.
    pub fn open_read_only(folder: &Path) -> Self {
        Self {
            root: folder.join(FORMAT),
            group: Group::from_folder(folder),
            journal: None,
            is_read_only: true,
            verdicts: Verdicts::default(),
            blob_cache: Mutex::default(),
            hashing_lock: Mutex::default(),
            tallest_stack: Mutex::default(),
        }
    }

    /// Keeps `cache gc` from removing the files with this digest, if uses are being recorded.
    fn claim(&self, digest: Digest) {
        if let Some(journal) = &self.journal {
            journal.claim(digest);
        }
    }

    /// Returns the path of a stored file, and claims that file.
    fn path(&self, folder: &str, digest: Digest) -> PathBuf {
        self.claim(digest);
        self.root.join(folder).join(digest.hex())
    }

    /// Where a blob belongs. To read one that was not just fetched, use [`Self::hashed_path`].
    pub fn blob_path(&self, digest: Digest) -> PathBuf {
        self.path("blobs", digest)
    }

    /// Reads a blob into memory, if it is here and matches its digest.
    pub fn read_small_blob(&self, digest: Digest) -> Option<Vec<u8>> {
        let path = self.blob_path(digest);
        crate::format::oci::check_json_size(path.metadata().ok()?.len()).ok()?;
        std::fs::read(path).ok().filter(|bytes| Digest::from_content(bytes) == digest)
    }

    pub fn add_bytes(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::from_content(bytes);
        if self.read_small_blob(digest).is_none() {
            self.commit_blob(self.file_with_content(bytes)?, digest)?;
        }
        Ok(digest)
    }

    /// Creates a file in `partial/`, which enters the store when it is committed.
    pub fn create_file(&self) -> Result<AtomicFile> {
        let file = AtomicFile::new(&self.root.join("partial"), atomic_file::READ_ONLY)?;
        self.group.share(file.file(), atomic_file::READ_ONLY);
        Ok(file)
    }

    fn file_with_content(&self, content: &[u8]) -> Result<AtomicFile> {
        let mut file = self.create_file()?;
        file.write_all(content)?;
        Ok(file)
    }
}
