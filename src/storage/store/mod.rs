//! The store: few, large, immutable files, named by content.
//!
//! ```text
//! v1/blobs/HEX      downloads and layers, by SHA-256
//! v1/results/HEX    a step's key -> the layers of its output
//! v1/indexes/HEX    a layer -> its entries and members, or what `check` found in it; can be remade
//! v1/notes/HEX      what earlier runs did; may be lost
//! v1/logs/          the steps' output
//! v1/partial/       what is being written
//! v1/uses/          which files each command used, for `cache gc`
//! v1/locks/         empty files that keep two builders from doing the same work
//! ```
//!
//! Correctness rests on write, sync, rename. Locks only save work: cluster file systems may lack them.

mod blobs;
mod gc;
mod group_sharing;
mod integrity;
mod step_results;
mod usage_journal;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use gc::{Item, Limits};
pub use step_results::Output;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::blob::{IndexedBlob, Stack};
use crate::system::atomic_file::{self, AtomicFile};
use crate::system::host;
use group_sharing::Group;
use usage_journal::Journal;

const FORMAT: &str = "v1";
/// Those that hold what is stored.
pub const FOLDERS: [&str; 7] = ["blobs", "indexes", "locks", "logs", "notes", "partial", "results"];

pub struct Store {
    root: PathBuf,
    group: Group,
    journal: Option<Journal>,
    open_layers: Mutex<BTreeMap<Digest, Arc<IndexedBlob>>>,
    hashing: Mutex<()>,
    /// A build asks for ever taller stacks of the same layers.
    tallest_stack: Mutex<Option<Stack>>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let store = Self::for_reading(folder);
        let folders = FOLDERS.map(|name| store.root.join(name));
        for folder in [&store.root].into_iter().chain(&folders) {
            store.group.make_folder(folder).with_context(|| {
                Diagnostic::failure("cannot open the store")
                    .hint("set `IMGBUILD_STORE` to a folder that you can write to")
            })?;
        }
        atomic_file::sweep(&store.root.join("partial"))?;
        crate::system::cachedir_tag::put_into(&store.root)?;
        Ok(store.recording_uses())
    }

    /// Has `cache gc` count what is asked for as used, where the store is there and can be written.
    pub fn recording_uses(self) -> Self {
        let journal = self.root.is_dir().then(|| Journal::start(&self.root, self.group).ok());
        Self { journal: journal.flatten(), ..self }
    }

    /// A store that may be another user's, or not there at all.
    pub fn for_reading(folder: &Path) -> Self {
        Self {
            root: folder.join(FORMAT),
            group: Group::of(folder),
            journal: None,
            open_layers: Mutex::default(),
            hashing: Mutex::default(),
            tallest_stack: Mutex::default(),
        }
    }

    /// While uses are recorded, whatever is asked for here is safe from `cache gc`.
    fn path(&self, folder: &str, digest: Digest) -> PathBuf {
        self.journal.iter().for_each(|journal| journal.claim(digest));
        self.root.join(folder).join(digest.hex())
    }

    pub fn blob_path(&self, digest: Digest) -> PathBuf {
        self.path("blobs", digest)
    }

    pub fn has_blob(&self, digest: Digest, size: u64) -> bool {
        self.blob_path(digest).metadata().is_ok_and(|file| file.len() == size)
    }

    /// A blob that is read whole, if it is here and matches its digest.
    pub fn small_blob(&self, digest: Digest) -> Option<Vec<u8>> {
        let path = self.blob_path(digest);
        crate::format::oci::check_json_size(path.metadata().ok()?.len()).ok()?;
        std::fs::read(path).ok().filter(|bytes| Digest::of(bytes) == digest)
    }

    pub fn add_bytes(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        if self.small_blob(digest).is_none() {
            self.draft_with(bytes)?.commit(&self.blob_path(digest))?;
        }
        Ok(digest)
    }

    pub fn draft(&self) -> Result<AtomicFile> {
        let draft = AtomicFile::new(&self.root.join("partial"), atomic_file::READ_ONLY)?;
        self.group.share(draft.file(), atomic_file::READ_ONLY);
        Ok(draft)
    }

    /// Each node has its own, since a lock may not show on the others.
    fn partial_path(&self, digest: Digest) -> PathBuf {
        self.path("partial", Digest::of(digest.hex() + &atomic_file::on_this_node()))
    }

    /// What an interrupted download has of this blob. Only for the holder of its lock.
    pub fn open_partial(&self, digest: Digest) -> Option<File> {
        self.group.open(&self.partial_path(digest)).ok()
    }

    /// Makes a blob of a download that is whole and checked.
    pub fn commit_partial(&self, digest: Digest, file: &File) -> Result<()> {
        let partial = self.partial_path(digest);
        let blob = self.blob_path(digest);
        file.sync_all().with_context(|| format!("cannot write `{}`", partial.display()))?;
        fs_err::rename(partial, &blob)?;
        // Last, since a read-only part could not be resumed. Only its owner can do it.
        let mut permissions = file.metadata()?.permissions();
        permissions.set_readonly(true);
        file.set_permissions(permissions).ok();
        Ok(atomic_file::sync_folder(atomic_file::folder_of(&blob))?)
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.journal.iter().for_each(|journal| journal.claim(Digest::of(name)));
        self.root.join("logs").join(name)
    }

    /// Empties the log at `path`, whoever wrote it.
    pub fn start_log(&self, path: &Path) -> Result<File> {
        host::remove_if_present(path)?;
        Ok(self.group.open(path)?)
    }

    /// Waits until nobody else works on `subject`. `None` if the file system cannot lock.
    pub fn lock(&self, subject: Digest, on_wait: impl FnOnce()) -> Option<File> {
        let file = self.group.open(&self.path("locks", subject)).ok()?;
        if let Err(error) = file.try_lock() {
            matches!(error, std::fs::TryLockError::WouldBlock).then(on_wait)?;
            file.lock().ok()?;
        }
        Some(file)
    }

    /// A note that cannot be read is as good as none.
    pub fn note<T: DeserializeOwned>(&self, subject: &impl Serialize) -> Option<T> {
        let json = std::fs::read(self.path("notes", Digest::of_value(subject))).ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub fn set_note(&self, subject: &impl Serialize, note: &impl Serialize) -> Result<()> {
        let path = self.path("notes", Digest::of_value(subject));
        let json = serde_json::to_vec(note)?;
        if std::fs::read(&path).is_ok_and(|old| old == json) {
            return Ok(());
        }
        self.draft_with(&json)?.commit(&path)
    }

    fn draft_with(&self, content: &[u8]) -> Result<AtomicFile> {
        let mut draft = self.draft()?;
        draft.write_all(content)?;
        Ok(draft)
    }
}
