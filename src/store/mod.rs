//! The store: few, large, immutable files, named by content.
//!
//! ```text
//! v1/blobs/HEX      downloads and layers, by SHA-256
//! v1/results/HEX    a step's key -> the layers of its output
//! v1/indexes/HEX    a layer -> its entries and members, or what `check` found in it; can be remade
//! v1/notes/HEX      what earlier runs did; may be lost
//! v1/logs/          the steps' output
//! v1/partial/       what is being written
//! v1/locks/         empty files that keep two builders from doing the same work
//! ```
//!
//! Correctness rests on write, sync, rename. Locks only save work: cluster file systems may lack them.

mod layers;
mod results;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use results::Output;

use crate::atomic::{self, Draft};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::layer::{Layer, Stack};

const FORMAT: &str = "v1";
const FOLDERS: [&str; 7] = ["blobs", "indexes", "locks", "logs", "notes", "partial", "results"];

pub struct Store {
    root: PathBuf,
    open_layers: Mutex<BTreeMap<Digest, Arc<Layer>>>,
    hashing: Mutex<()>,
    /// A build asks for ever taller stacks of the same layers.
    tallest_stack: Mutex<Option<Stack>>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let root = folder.join(FORMAT);
        for name in FOLDERS {
            fs_err::create_dir_all(root.join(name)).with_context(|| {
                Diagnostic::failure("cannot open the store")
                    .hint("set `IMGBUILD_STORE` to a folder that you can write to")
            })?;
        }
        atomic::sweep(&root.join("partial"))?;
        atomic::mark_as_cache(&root)?;
        Ok(Self::for_reading(folder))
    }

    /// A store that may be another user's, or not there at all.
    pub fn for_reading(folder: &Path) -> Self {
        Self {
            root: folder.join(FORMAT),
            open_layers: Mutex::default(),
            hashing: Mutex::default(),
            tallest_stack: Mutex::default(),
        }
    }

    fn path(&self, folder: &str, digest: Digest) -> PathBuf {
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
        crate::oci::check_json_size(path.metadata().ok()?.len()).ok()?;
        std::fs::read(path).ok().filter(|bytes| Digest::of(bytes) == digest)
    }

    pub fn add_bytes(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        if self.small_blob(digest).is_none() {
            self.draft_with(bytes)?.commit(&self.blob_path(digest))?;
        }
        Ok(digest)
    }

    pub fn draft(&self) -> Result<Draft> {
        Draft::new(&self.root.join("partial"), atomic::READ_ONLY)
    }

    /// Where an interrupted download of this blob waits to be resumed. Only for the holder of its lock.
    pub fn partial_path(&self, digest: Digest) -> PathBuf {
        self.path("partial", digest)
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.root.join("logs").join(name)
    }

    /// Waits until nobody else works on `subject`. `None` if the file system cannot lock.
    pub fn lock(&self, subject: Digest, on_wait: impl FnOnce()) -> Option<File> {
        let file =
            File::options().append(true).create(true).open(self.path("locks", subject)).ok()?;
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
        atomic::write(&self.path("notes", Digest::of_value(subject)), &serde_json::to_vec(note)?)
    }

    fn draft_with(&self, content: &[u8]) -> Result<Draft> {
        let mut draft = self.draft()?;
        draft.write_all(content)?;
        Ok(draft)
    }
}
