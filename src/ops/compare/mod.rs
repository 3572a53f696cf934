//! Compares the packages and the files of two images, and guesses why two builds of one differ.

mod files;
mod likely_cause;
mod packages;

use serde::Serialize;

pub use files::{FileChange, files};
pub use likely_cause::{BuildConditions, Cause};
pub use packages::packages;

/// The files that one step made differently in two builds.
#[derive(Serialize)]
pub struct StepDifference {
    pub step: String,
    pub files: Vec<DifferingFile>,
}

#[derive(Serialize)]
pub struct DifferingFile {
    #[serde(flatten)]
    pub file: FileChange,
    pub cause: Option<Cause>,
}
