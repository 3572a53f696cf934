//! Keeps each script's `/build`, so that `--resume` can continue in it.
//!
//! The folder lies outside the step's work folder from the start, and so survives a kill.

use std::fs::File;
use std::path::Path;

use anyhow::Result;

use super::{Build, StepResults, unpack_sources};
use crate::base::digest::Digest;
use crate::base::event::Event;
use crate::recipe::plan::{Action, StepId};
use crate::storage::scratch::{make_folder, remove_tree};

pub struct BuildFolder {
    /// Whether the folder holds an earlier run's files.
    pub is_resumed: bool,
    _lock: File,
}

impl Build<'_> {
    /// Makes `build` in the sandbox's folder `work` a link to the step's persistent folder.
    pub(super) fn link_build_folder(
        &self,
        id: StepId,
        step_results: &StepResults,
        work: &Path,
    ) -> Result<Option<BuildFolder>> {
        let step = &self.plan.steps[id];
        if self.options.is_transient || !matches!(step.action, Action::Script { .. }) {
            return Ok(None);
        }
        let target = self.variant_of(step).variant.target.as_ref();
        let identity = Digest::from_value(&(&self.naming.identity, &step.name, target));
        let Some((folder, lock)) = self.context.scratch()?.build_folder(identity)? else {
            return Ok(None);
        };

        // Every file in a root has the same time, so make would not notice a new compiler or header.
        let contents: Vec<_> =
            step_results.lower_outputs(step).map(|output| output.content_digest()).collect();
        let inputs_digest = Digest::from_value(&(contents, &step.env)).hex();
        let build = folder.join("build");
        let stamp = folder.join("surroundings");
        let earlier_digest =
            if self.options.resumes { std::fs::read_to_string(&stamp).ok() } else { None };
        let is_resumed =
            earlier_digest.as_ref() == Some(&inputs_digest) && unpack_sources::are_unpacked(&build);
        if earlier_digest.is_some() {
            let label = self.plan.label(id);
            let note = if is_resumed {
                format!("Resuming `{label}`")
            } else {
                format!("Starting `{label}` afresh, since what it sees has changed")
            };
            self.context.observer.notify(Event::Note(&note));
        }
        if !is_resumed {
            std::fs::remove_file(&stamp).ok();
            remove_tree(&build)?;
            make_folder(&build, 0o755)?;
            fs_err::write(&stamp, inputs_digest)?;
        }
        fs_err::os::unix::fs::symlink(build, work.join("build"))?;
        Ok(Some(BuildFolder { is_resumed, _lock: lock }))
    }
}
