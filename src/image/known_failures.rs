//! Remembers that an image has failed its tests or its check, in `OUT/.imgbuild/NAME-TARGET.failed-*`.
//!
//! This is not in the record, since an image can fail before it is first written, and in a Slurm job.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::output_record::RecordedFile;
use super::outputs::{Outputs, file_stem};
use super::record_file::{STATE_FOLDER, create_state_folder};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::target::Target;
use crate::system::{atomic_file, host};

/// What `make` requires of an image, unless it is told to skip that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Test,
    Check,
}

impl Gate {
    pub const ALL: [Self; 2] = [Self::Test, Self::Check];

    pub fn name(self) -> &'static str {
        match self {
            Self::Test => "test",
            Self::Check => "check",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    /// The digest of all that decides the image which failed.
    pub inputs: Digest,
    /// Whether the user has since made the image again, and skipped what it fails.
    pub is_accepted: bool,
}

impl Outputs<'_> {
    fn failure_path(&self, target: Option<&Target>, gate: Gate) -> PathBuf {
        let name = format!("{}.failed-{}", file_stem(self.name, target), gate.name());
        self.folder.join(STATE_FOLDER).join(name)
    }

    /// Records how a variant has failed, or with `None` that it has passed.
    pub fn set_failure(
        &self,
        target: Option<&Target>,
        gate: Gate,
        failure: Option<Failure>,
    ) -> Result<()> {
        let path = self.failure_path(target, gate);
        let Some(failure) = failure else { return Ok(host::remove_if_present(&path)?) };
        create_state_folder(self.folder)?;
        atomic_file::write(&path, &serde_json::to_vec(&failure)?)
    }

    /// The failure of the image with these `inputs`, if one is known.
    pub fn failure(
        &self,
        target: Option<&Target>,
        gate: Gate,
        inputs: Digest,
    ) -> Result<Option<Failure>> {
        let path = self.failure_path(target, gate);
        let Some(json) = host::read_if_present(&path)? else { return Ok(None) };
        let failure: Failure = serde_json::from_slice(&json).with_context(|| {
            Diagnostic::failure(format!("`{}` is damaged", path.display())).hint("delete it")
        })?;
        Ok(Some(failure).filter(|failure| failure.inputs == inputs))
    }

    pub fn failures_of(&self, file: &RecordedFile) -> Result<Vec<(Gate, Failure)>> {
        let Some(recipe) = file.recipe() else { return Ok(Vec::new()) };
        let mut failures = Vec::new();
        for gate in Gate::ALL {
            let failure = self.failure(file.target.as_ref(), gate, recipe.inputs)?;
            failures.extend(failure.map(|failure| (gate, failure)));
        }
        Ok(failures)
    }

    /// A sentence that says what `file` has failed.
    pub fn describe_failure(&self, file: &RecordedFile, gate: Gate) -> String {
        let path = self.path(file.target.as_ref(), file.format);
        format!("`{}` failed a {} when `make` last tried it", path.display(), gate.name())
    }
}
