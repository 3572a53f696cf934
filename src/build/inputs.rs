//! The files that a step needs: what to download, and how they reach its sandbox.

use anyhow::{Result, ensure};

use super::Build;
use super::task::{Archive, Task};
use crate::diagnostic::Diagnostic;
use crate::fetch::Download;
use crate::lock::Package;
use crate::plan::{Action, Input, Step};
use crate::resolve::LockedVariant;
use crate::sandbox::Sandbox;
use crate::scratch::{remove_tree, set_meta};
use crate::source::path::PathSource;
use crate::spec::SourceAddress;
use crate::tree::Meta;

impl Build<'_> {
    /// The first variant that uses a step. Any of them has all that the step needs.
    pub(super) fn variant_of(&self, step: &Step) -> &LockedVariant {
        &self.variants[*step.variants.keys().next().expect("every step is some variant's")]
    }

    pub(super) fn downloads(&self, step: &Step) -> Vec<Download> {
        let wanted: Vec<_> = match &step.action {
            Action::Deb(packages) | Action::Conda(packages) => {
                packages.iter().map(|it| it.digest).collect()
            }
            Action::Script { sources, .. } => sources.values().map(|input| input.digest).collect(),
            Action::Image(_) | Action::Finish { .. } | Action::Test { .. } => return Vec::new(),
        };
        let mut downloads = self.variant_of(step).downloads();
        downloads.retain(|download| wanted.contains(&download.digest));
        downloads
    }

    /// Puts a step's inputs in place, and returns what is to be done inside.
    pub(super) fn stage(&self, step: &Step, sandbox: &mut Sandbox) -> Result<Task> {
        let mut package = |it: &Package| {
            sandbox.add_input(it.file_name(), &self.engine.store.blob_path(it.digest))
        };
        Ok(match &step.action {
            Action::Deb(packages) => {
                Task::Deb(packages.iter().map(package).collect::<Result<_>>()?)
            }
            Action::Conda(packages) => Task::Conda(
                packages.iter().map(|it| Ok((it.clone(), package(it)?))).collect::<Result<_>>()?,
            ),
            Action::Script { run, sources, .. } => {
                let mut archives = Vec::new();
                for (name, input) in sources {
                    archives.extend(self.stage_source(name, input, sandbox)?);
                }
                Task::Script { archives, run: run.clone() }
            }
            Action::Finish { .. } => Task::LoaderCache,
            Action::Test { run } => Task::Test { run: run.clone() },
            Action::Image(_) => unreachable!("a base image needs no sandbox"),
        })
    }

    /// Copies a folder to `/build`. A single file is returned, to be unpacked inside.
    fn stage_source(
        &self,
        name: &str,
        input: &Input,
        sandbox: &mut Sandbox,
    ) -> Result<Option<Archive>> {
        let outside = sandbox.build_folder().with_file_name("sources").join(name);
        let (file_name, file) = match &input.source.value {
            SourceAddress::Url { .. } => {
                (input.file_name().unwrap_or_default(), self.engine.store.blob_path(input.digest))
            }
            SourceAddress::Path { location, exclude, .. } => {
                let read = PathSource::read(&input.source, location, exclude)?;
                ensure!(
                    read.digest() == input.digest,
                    Diagnostic::failure(format!("the source `{name}` changed during the build"))
                        .hint("run it again; if the build itself writes there, a log say, list that file under `exclude`")
                );
                let Some(file_name) = read.single_file() else {
                    read.files.copy_to(&sandbox.build_folder().join(name))?;
                    set_meta(&sandbox.build_folder(), Meta::new(0o755))?;
                    return Ok(None);
                };
                remove_tree(&outside)?;
                read.files.copy_to(&outside)?;
                (file_name.clone(), outside.join(file_name))
            }
        };
        let file = sandbox.add_input(&format!("source-{name}"), &file)?;
        Ok(Some(Archive { file, file_name, source: name.into() }))
    }
}
