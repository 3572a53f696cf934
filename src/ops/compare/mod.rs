//! Compares the packages and the files of two images, and guesses why two builds of one differ.

mod files;
mod likely_cause;
mod likely_package;
mod packages;

use std::collections::BTreeSet;

use serde::Serialize;

pub use files::{FileChange, files};
pub use likely_cause::{BuildConditions, Cause};
pub use likely_package::InstallScripts;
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
    /// The package that has the file, or those whose install scripts most likely wrote it.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub packages: BTreeSet<String>,
}
