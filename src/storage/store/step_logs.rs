//! Where each step's log is kept.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Store;
use crate::base::digest::Digest;
use crate::system::host;

impl Store {
    pub fn log_path(&self, name: &str) -> PathBuf {
        self.claim(Digest::from_content(name));
        self.root.join("logs").join(name)
    }

    /// Empties the log at `path`, whoever wrote it.
    pub fn start_log(&self, path: &Path) -> Result<File> {
        host::remove_if_present(path)?;
        Ok(self.group.open(path)?)
    }
}
