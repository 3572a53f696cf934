//! Runs a package's backend in the sandbox, to learn what the package is called and what it
//! requires.

use anyhow::{Result, bail, ensure};
use pep440_rs::VersionSpecifiers;
use serde::Deserialize;

use super::{Expander, sdist_metadata};
use crate::base::diagnostic::Diagnostic;
use crate::ops::resolve::{LockPolicy, LockedVariant};
use crate::packages::pypi::metadata::Metadata;
use crate::recipe::lock::Lock;
use crate::recipe::spec::python::Origin;
use crate::recipe::spec::{Expansion, SourceAddress, SourceBuild, Variant};
use crate::sources::file_set::FileSet;

/// A backend may ask for more each time that it is given what it asked for.
const MAX_ROUNDS: usize = 4;

/// What a build's script reports about its package.
#[derive(Deserialize)]
struct Report {
    /// The build requirements that the backend asks for.
    requires: Vec<String>,
    editable: bool,
    /// The text of `METADATA`. It is missing if the backend first needs more build requirements.
    metadata: Option<String>,
    /// The files that the backend was seen to read.
    #[serde(default)]
    reads: Vec<String>,
}

impl Expander<'_, '_> {
    /// Fills in the package's name, version and requirements. The backend runs again until it has
    /// all the build requirements that it asks for.
    pub(super) fn read_metadata(&mut self, mut build: SourceBuild) -> Result<SourceBuild> {
        if build.has_metadata() {
            return Ok(build);
        }
        ensure!(
            !self.in_progress.contains(&build.source),
            Diagnostic::bad_input(format!(
                "building `{}` needs `{}` itself",
                build.source, build.name
            ))
            .hint("ask for a version of it that has a wheel")
        );
        self.in_progress.push(build.source.clone());
        for _ in 0..MAX_ROUNDS {
            let (variant, lock) = self.lock_with_builds(vec![build.clone()], Some(&build.layer))?;
            if self.run_backend(&mut build, variant, lock)? {
                self.in_progress.pop();
                return Ok(build);
            }
        }
        bail!("the build of `{}` asks for other packages each time", build.source)
    }

    /// Runs the backend once, and returns whether it got as far as the metadata.
    fn run_backend(
        &mut self,
        build: &mut SourceBuild,
        variant: Variant,
        lock: Lock,
    ) -> Result<bool> {
        let locked = LockedVariant {
            variant,
            lock,
            base: self.base.cloned(),
            provenance: FileSet::default(),
        };
        let known = [&build.setup.build_requires[..], &build.backend_requires].concat();
        let report: Report =
            serde_json::from_slice(&(self.locker.probe)(&locked, &build.layer, &known)?)?;
        let Some(metadata) = report.metadata else {
            build
                .backend_requires
                .extend(report.requires.into_iter().filter(|line| !known.contains(line)));
            return Ok(false);
        };
        let Metadata { name, version, requires, requires_python } =
            Metadata::parse(&metadata, None);
        ensure!(
            !name.is_empty() && !version.is_empty(),
            "the package at `{}` has no name or no version",
            build.source
        );
        let python = locked.variant.expansion.python.version.parse()?;
        if let Some(range) = requires_python
            && build.is_direct()
        {
            ensure!(
                range.parse::<VersionSpecifiers>().map_or(true, |range| range.contains(&python)),
                Diagnostic::bad_input(format!(
                    "`{name}` needs Python {range}, and the image has {python}"
                ))
                .hint("choose another in `.python-version`, or with `vars.python` in the spec")
            );
        }
        build.editable &= report.editable;
        if build.source.folder().is_some() {
            let inspection = self.inspect(build)?;
            build.reads = inspection.files.build_inputs(&report.reads);
            build.input = inspection.input_digest(build);
        }
        build.name = name;
        build.version = version;
        build.requires = requires;
        Ok(true)
    }

    /// Updates `expansion` for the user's edits. Returns `None` if it has to be worked out again. A
    /// backend whose files changed runs again among the packages that are locked for it.
    pub(super) fn refresh(&mut self, mut expansion: Expansion) -> Result<Option<Expansion>> {
        self.contents.python = Some(expansion.python.clone());
        // A bundle has only the skeleton of a folder, and cannot have changed.
        let is_bundle = self.locker.found.bundle.is_some();
        let is_local =
            |build: &SourceBuild| matches!(build.source, Origin::Path { .. }) && !is_bundle;
        let local: Vec<_> = expansion
            .builds
            .iter()
            .cloned()
            .enumerate()
            .filter(|(_, build)| is_local(build))
            .collect();
        let mut is_fresh = true;
        for (number, old) in local {
            let inspection = self.inspect(&old)?;
            if inspection.setup == old.setup && inspection.input_digest(&old) == old.input {
                continue;
            }
            let mut new = old.clone();
            is_fresh = inspection.setup == old.setup
                && inspection.listing.is_some()
                && self.locker.policy != LockPolicy::Locked
                && self.run_backend_again(&mut new, &expansion)?
                && (&new.name, &new.requires, new.editable)
                    == (&old.name, &old.requires, old.editable);
            if !is_fresh {
                break;
            }
            expansion.builds[number] = new;
        }
        self.contents.python = None;
        Ok(is_fresh.then_some(expansion))
    }

    fn run_backend_again(
        &mut self,
        build: &mut SourceBuild,
        expansion: &Expansion,
    ) -> Result<bool> {
        let mut variant = self.evaluate(expansion)?;
        for layer in variant.layers.iter_mut().filter(|layer| layer.name == build.layer) {
            let Some(script) = &mut layer.script else { continue };
            // The backend may now read other files, so it gets the whole folder.
            for source in script.sources.values_mut() {
                if let SourceAddress::Path { selection, .. } = &mut source.value {
                    selection.stub_rules = None;
                }
            }
        }
        let lock =
            self.locker.lock_layers(&mut variant, self.base, &sdist_metadata(&expansion.builds))?;
        self.run_backend(build, variant, lock)
    }
}
