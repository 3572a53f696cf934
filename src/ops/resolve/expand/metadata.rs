//! Runs a package's backend in the sandbox, to learn what the package is called and what it requires.

use anyhow::{Result, bail, ensure};
use pep440_rs::VersionSpecifiers;
use serde::Deserialize;

use super::{Expander, metadata_of};
use crate::base::diagnostic::Diagnostic;
use crate::ops::resolve::{LockedVariant, Policy};
use crate::packages::pypi::metadata::Metadata;
use crate::recipe::spec::python::Origin;
use crate::recipe::spec::{Expansion, SourceAddress, SourceBuild};
use crate::sources::file_set::FileSet;

/// A backend may ask for more each time that it is given what it asked for.
const MAX_ROUNDS: usize = 4;

/// What a build's script says of its package.
#[derive(Deserialize)]
struct Report {
    requires: Vec<String>,
    editable: bool,
    metadata: Option<String>,
    #[serde(default)]
    reads: Vec<String>,
}

impl Expander<'_, '_> {
    /// Runs the package's backend in the sandbox, with the build requirements that it asks for.
    pub(super) fn describe(&mut self, mut build: SourceBuild) -> Result<SourceBuild> {
        if build.is_described() {
            return Ok(build);
        }
        ensure!(
            !self.describing.contains(&build.source),
            Diagnostic::bad_input(format!(
                "building `{}` needs `{}` itself",
                build.source, build.name
            ))
            .hint("ask for a version of it that has a wheel")
        );
        self.describing.push(build.source.clone());
        for _ in 0..MAX_ROUNDS {
            let (variant, lock) = self.complete(vec![build.clone()], Some(&build.layer))?;
            let locked = LockedVariant {
                variant,
                lock,
                base: self.base.cloned(),
                record: FileSet::default(),
            };
            if self.run_backend(&mut build, &locked)? {
                self.describing.pop();
                return Ok(build);
            }
        }
        bail!("the build of `{}` asks for other packages each time", build.source)
    }

    /// Returns whether it got as far as the metadata.
    fn run_backend(&mut self, build: &mut SourceBuild, locked: &LockedVariant) -> Result<bool> {
        let known = [&build.setup.build_requires[..], &build.backend_requires].concat();
        let report: Report =
            serde_json::from_slice(&(self.locker.probe)(locked, &build.layer, &known)?)?;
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
        if let Some(range) = requires_python.filter(|_| build.is_direct()) {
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
            build.reads = inspection.files.reads(&report.reads);
            build.input = inspection.input(build);
        }
        build.name = name;
        build.version = version;
        build.requires = requires;
        Ok(true)
    }

    /// `expansion` as it holds after the user's edits, or `None` if it has to be worked out again. A backend
    /// whose files changed runs again among the packages that are locked for it.
    pub(super) fn refreshed(&mut self, mut expansion: Expansion) -> Result<Option<Expansion>> {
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
            if inspection.setup == old.setup && inspection.input(&old) == old.input {
                continue;
            }
            let mut new = old.clone();
            is_fresh = inspection.setup == old.setup
                && inspection.listing.is_some()
                && self.locker.policy != Policy::Frozen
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
        let layer = variant.layers.iter_mut().filter(|layer| layer.name == build.layer);
        for source in
            layer.flat_map(|layer| &mut layer.script).flat_map(|script| script.sources.values_mut())
        {
            if let SourceAddress::Path { selection, .. } = &mut source.value {
                selection.skeleton = None;
            }
        }
        let lock =
            self.locker.lock_as_it_is(&mut variant, self.base, &metadata_of(&expansion.builds))?;
        self.run_backend(
            build,
            &LockedVariant { variant, lock, base: self.base.cloned(), record: FileSet::default() },
        )
    }
}
