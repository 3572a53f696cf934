//! How two images differ, in their packages and their files, and why two builds of one might.

mod cause;
mod files;
mod packages;

use serde::Serialize;

pub use cause::{Cause, Conditions};
pub use files::{FileChange, files};
pub use packages::packages;

/// What one step made otherwise.
#[derive(Serialize)]
pub struct Difference {
    pub step: String,
    pub files: Vec<DifferingFile>,
}

#[derive(Serialize)]
pub struct DifferingFile {
    #[serde(flatten)]
    pub file: FileChange,
    pub cause: Option<Cause>,
}
