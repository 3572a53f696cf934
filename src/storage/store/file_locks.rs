//! File locks, by which two commands avoid doing the same work at once.

use std::fs::{File, TryLockError};

use super::Store;
use crate::base::digest::Digest;

impl Store {
    /// Waits until nobody else works on `key`. Returns `None` if the file system cannot lock.
    pub fn lock(&self, key: Digest, on_wait: impl FnOnce()) -> Option<File> {
        let file = self.group.open(&self.path("locks", key)).ok()?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock().ok()?;
            }
            Err(TryLockError::Error(_)) => return None,
        }
        Some(file)
    }
}
