//! The files that a step needs: what to download, and how they reach its sandbox.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::Build;
use super::sandbox_task::Task;
use super::sources::{Archive, INCOMING, Patch, Sources};
use crate::base::diagnostic::Diagnostic;
use crate::net::fetch::{Download, Needs};
use crate::ops::resolve::LockedVariant;
use crate::packages::pypi::index::file_name;
use crate::packages::pypi::uv;
use crate::recipe::lock::{BUILT, Package, SUPPLIED};
use crate::recipe::plan::{Action, Input, Step};
use crate::recipe::spec::{SourceAddress, patched_by};
use crate::sources::path::PathSource;
use crate::storage::sandbox::Sandbox;
use crate::storage::scratch::remove_tree;

const PATCH_ENDINGS: [&[u8]; 2] = [b".patch", b".diff"];

impl Build<'_> {
    /// The first variant that uses a step. Any of them has all that the step needs.
    pub(super) fn variant_of(&self, step: &Step) -> &LockedVariant {
        &self.variants[*step.variants.keys().next().expect("every step is some variant's")]
    }

    pub(super) fn downloads(&self, step: &Step) -> Result<Vec<Download>> {
        let wanted: Vec<_> = match &step.action {
            Action::Deb(packages) | Action::Conda(packages) => {
                packages.iter().map(|it| it.digest).collect()
            }
            Action::Pypi(wheels) => wheels
                .iter()
                .map(|it| it.digest)
                .chain(uv::installer().map(|it| it.digest))
                .collect(),
            Action::Script { sources, .. } => sources.values().map(|input| input.digest).collect(),
            Action::Image(_) | Action::Finish { .. } | Action::Test { .. } => return Ok(Vec::new()),
        };
        let mut downloads = self.variant_of(step).downloads()?;
        downloads.retain(|download| wanted.contains(&download.digest));
        Ok(downloads)
    }

    /// An hour of compiling should not end at a source that was never within reach.
    pub(super) fn require_hosts<'s>(&self, steps: impl Iterator<Item = &'s Step>) -> Result<()> {
        let fetcher = &self.context.fetcher;
        let mut missing = BTreeSet::new();
        let mut needs = Needs::new();
        for step in steps {
            let absent = self
                .downloads(step)?
                .into_iter()
                .filter(|it| !fetcher.store.has_blob(it.digest, it.size));
            missing.extend(absent.map(|download| download.digest));
        }
        for variant in self.variants {
            variant.needs(fetcher, |digest| missing.contains(&digest), &mut needs);
        }
        fetcher.require(&needs)
    }

    /// Puts a step's inputs in place, and returns what is to be done inside, one after another.
    pub(super) fn stage(&self, step: &Step, sandbox: &mut Sandbox) -> Result<Vec<Task>> {
        let mut package = |it: &Package| {
            sandbox.add_input(&file_name(&it.path), &self.context.store.blob_path(it.digest))
        };
        Ok(vec![match &step.action {
            Action::Deb(packages) => {
                let (supplied, real): (Vec<_>, Vec<_>) =
                    packages.iter().cloned().partition(|it| it.repo == SUPPLIED);
                Task::Deb { files: real.iter().map(package).collect::<Result<_>>()?, supplied }
            }
            Action::Conda(packages) => Task::Conda(
                packages.iter().map(|it| Ok((it.clone(), package(it)?))).collect::<Result<_>>()?,
            ),
            Action::Pypi(wheels) => Task::Wheels {
                installer: uv::installer().map(&mut package).collect::<Result<_>>()?,
                wheels: wheels
                    .iter()
                    .filter(|wheel| wheel.repo != BUILT)
                    .map(package)
                    .collect::<Result<_>>()?,
                built: wheels.iter().filter(|wheel| wheel.repo == BUILT).cloned().collect(),
            },
            Action::Script { run, sources, listed_as, .. } => {
                let mut staged = Sources { listed_as: listed_as.clone(), ..Sources::default() };
                remove_tree(&sandbox.build_folder().join(INCOMING))?;
                for (name, input) in sources {
                    self.stage_source(name, input, sandbox, &mut staged)?;
                }
                return Ok(vec![Task::Sources(staged), Task::Script { run: run.clone() }]);
            }
            Action::Finish { activates: true, .. } => {
                return Ok(vec![Task::LoaderCache, Task::Activation(step.env.clone())]);
            }
            Action::Finish { .. } => Task::LoaderCache,
            Action::Test { run } => Task::Test { run: run.clone() },
            Action::Image(_) => unreachable!("a base image needs no sandbox"),
        }])
    }

    /// Copies a folder in. A single file is unpacked, and a patch applied, inside.
    fn stage_source(
        &self,
        name: &str,
        input: &Input,
        sandbox: &mut Sandbox,
        staged: &mut Sources,
    ) -> Result<()> {
        let (file_name, file) = if let SourceAddress::Path { path, location, selection } =
            &input.source.value
        {
            let read = PathSource::read(&input.source, location, selection)?;
            ensure!(
                read.digest() == input.digest,
                Diagnostic::failure(format!("the source `{name}` changed during the build"))
                    .hint("run it again; if the build itself writes there, a log say, list that file in `.gitignore` or under `exclude`")
            );
            if let Some(source) = patched_by(name) {
                let patches = patches(&read, source)?;
                let none =
                    || input.source.error(format!("`{path}` holds no `.patch` or `.diff` file"));
                ensure!(!patches.is_empty(), none());
                staged.patches.extend(patches);
                return Ok(());
            }
            let Some(file_name) = read.single_file() else {
                return read.files.copy_to(&sandbox.build_folder().join(INCOMING).join(name));
            };
            let outside = sandbox.upper().with_file_name("sources").join(name);
            remove_tree(&outside)?;
            read.files.copy_to(&outside)?;
            (file_name.clone(), outside.join(file_name))
        } else {
            (
                input.file_name.clone().unwrap_or_default(),
                self.context.store.blob_path(input.digest),
            )
        };
        let file = sandbox.add_input(&format!("source-{name}"), &file)?;
        staged.archives.push(Archive { file, file_name, source: name.into() });
        Ok(())
    }
}

/// One file, or those of a folder in name order.
fn patches(read: &PathSource, source: &str) -> Result<Vec<Patch>> {
    let mut patches = Vec::new();
    for (entry, content) in read.files.iter() {
        if read.single_file().is_some() || PATCH_ENDINGS.iter().any(|it| entry.path.ends_with(it)) {
            let mut text = Vec::new();
            content.open()?.read_to_end(&mut text)?;
            patches.push(Patch {
                name: entry.path.to_string(),
                text: text.into(),
                source: source.into(),
            });
        }
    }
    Ok(patches)
}
