//! The error for a stored file whose bytes have changed since they were hashed.

use std::fmt;
use std::path::PathBuf;

/// A command that meets this error starts again, and then replaces the file.
#[derive(Debug)]
pub struct Damaged(pub PathBuf);

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` is damaged", self.0.display())
    }
}

impl std::error::Error for Damaged {}
