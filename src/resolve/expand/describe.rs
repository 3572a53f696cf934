//! Finds out what a package that is built from source is called, what it requires, and what building it takes.

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use pep440_rs::VersionSpecifiers;
use serde::Deserialize;

use super::{Expander, metadata_of};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::lock::{BUILT, PYPI, Package};
use crate::resolve::explain::asks;
use crate::resolve::{LockedVariant, Policy, downloads};
use crate::source::files::FileSet;
use crate::source::path::{Listing, PathSource, git_in};
use crate::source::pypi::inspect::{SourceFiles, digest_of};
use crate::source::pypi::metadata::{Metadata, public_version};
use crate::spec::python::{Ask, Direct, Origin};
use crate::spec::{
    BuildSetup, Ecosystem, Expansion, Location, Python, Source, SourceAddress, SourceBuild,
    Variant, Written,
};

/// Its editable packages compile when they are imported, which a read-only image cannot.
const NOT_EDITABLE: &str = "mesonpy";
/// A build whose files hold one of these takes its version from git.
const VERSION_FROM_GIT: [&str; 6] =
    ["setuptools_scm", "setuptools-scm", "hatch-vcs", "dynamic-versioning", "\"scm\"", "pbr"];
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

/// A source, as it is now.
struct Inspection {
    files: SourceFiles,
    /// Of a folder.
    listing: Option<Listing>,
    /// Of any other.
    digest: Digest,
    setup: BuildSetup,
}

impl Inspection {
    fn input(&self, build: &SourceBuild) -> Digest {
        // A build file that is new counts too.
        let paths = &build.reads | &self.files.reads(&[]);
        self.listing.as_ref().map_or(self.digest, |listing| digest_of(listing, &paths))
    }
}

fn unread(name: &str, source: Origin) -> SourceBuild {
    SourceBuild {
        name: name.into(),
        version: String::new(),
        layer: format!("{name}-wheel"),
        has_recipe: false,
        requires: Vec::new(),
        setup: BuildSetup::default(),
        backend_requires: Vec::new(),
        editable: source.folder().is_some(),
        reads: std::collections::BTreeSet::new(),
        input: Digest::of(""),
        source,
    }
}

impl Expander<'_, '_> {
    fn inspect(&mut self, build: &SourceBuild) -> Result<Inspection> {
        let bare = SourceBuild {
            has_recipe: false,
            layer: format!("{}-wheel", build.source_name()),
            ..build.clone()
        };
        let variant = self.evaluate(&self.sketch(std::slice::from_ref(&bare), &[]))?;
        let (name, source) = variant
            .layer(&bare.layer)
            .and_then(|layer| layer.sources().next())
            .context("it has no source")?;
        let mut inspection = Inspection {
            files: SourceFiles::default(),
            listing: None,
            digest: Digest::of(""),
            setup: BuildSetup::default(),
        };
        let file = match &source.value {
            SourceAddress::Path { location: Location::Disk(folder), selection, .. }
                if folder.is_dir() =>
            {
                let listing = PathSource::list(source, folder, selection)?;
                inspection.files = SourceFiles::of_folder(&listing)?;
                inspection.listing = Some(listing);
                None
            }
            _ => Some(self.fetch(&variant, (&bare.layer, name), source, &mut inspection.digest)?),
        };
        if build.source.is_wheel() {
            return Ok(inspection);
        } else if let Some(file) = file {
            inspection.files = SourceFiles::of_archive(&file, build.source.subdirectory())?;
        }
        let more = self
            .written
            .layers
            .iter()
            .filter_map(|layer| layer.declared.build_requires.get(&build.name));
        inspection.setup = inspection
            .files
            .setup(&self.catalogue, &more.flatten().cloned().collect::<Vec<_>>())?;
        if let SourceAddress::Path { location, .. } = &source.value
            && inspection.listing.is_some()
            && inspection.files.mentions(&VERSION_FROM_GIT)
        {
            let tag =
                git_in(location.path(), &["describe", "--tags", "--abbrev=0", "--match=*[0-9]*"]);
            let tag = tag.map(|tag| {
                tag.trim()
                    .to_str_lossy()
                    .trim_start_matches(|c: char| !c.is_ascii_digit())
                    .to_owned()
            });
            // A copy with no history has the version that was locked.
            let locked = || {
                self.earlier(&build.source).find_map(|(_, old)| old.setup.tagged_version.clone())
            };
            inspection.setup.tagged_version = Some(tag.or_else(locked).unwrap_or("0".into()));
        }
        Ok(inspection)
    }

    /// Locks a source that is one file, and returns where that is.
    fn fetch(
        &mut self,
        variant: &Variant,
        (layer, name): (&str, &str),
        source: &Source,
        digest: &mut Digest,
    ) -> Result<std::path::PathBuf> {
        let locked = self.locker.source(variant, self.base, (layer, name), source)?;
        *digest = locked.digest;
        self.locker.attempts.sources.insert(locked.clone());
        let fetcher = &self.locker.engine.fetcher;
        match (&source.value, downloads::of_source(variant, source, &locked)?) {
            (SourceAddress::Path { location, .. }, _) => Ok(location.path().into()),
            (_, download) => fetcher
                .fetch_all(download.as_slice())
                .map(|()| fetcher.store.blob_path(locked.digest)),
        }
    }

    /// The builds of `source` that a lock has.
    fn earlier(&self, source: &Origin) -> impl Iterator<Item = (&Expansion, &SourceBuild)> {
        let expansions = self.locker.new.expansions.iter().chain(&self.locker.old.expansions);
        expansions.filter_map(move |expansion| Some((expansion, expansion.build_of(source)?)))
    }

    /// `build` with its setup, and with its metadata if that was read of the same files for the same Python.
    fn inspected(&mut self, build: SourceBuild) -> Result<(SourceBuild, SourceFiles)> {
        let inspection = self
            .inspect(&build)
            .with_context(|| format!("cannot read the package at `{}`", build.source))?;
        let release =
            |python: &Python| python.version.split('.').take(2).collect::<Vec<_>>().join(".");
        let python = self.contents.python.as_ref().map(release);
        let known = self.earlier(&build.source).find(|(expansion, old)| {
            !old.has_recipe
                && python == Some(release(&expansion.python))
                && old.input == inspection.input(old)
                && old.setup.build_requires == inspection.setup.build_requires
                && old.setup.tagged_version == inspection.setup.tagged_version
        });
        let build = match known {
            Some((_, old)) => SourceBuild { layer: build.layer, ..old.clone() },
            None => SourceBuild {
                input: inspection.digest,
                editable: build.editable && inspection.setup.backend != NOT_EDITABLE,
                ..build
            },
        };
        Ok((SourceBuild { setup: inspection.setup, ..build }, inspection.files))
    }

    pub(super) fn inspect_direct(
        &mut self,
        direct: &Written<Direct>,
        others: &[SourceBuild],
    ) -> Result<SourceBuild> {
        let Direct { name, origin, .. } = &direct.value;
        let mut build =
            unread(&name.clone().unwrap_or_else(|| origin.likely_name()), origin.clone());
        if let Some(other) = others.iter().find(|other| Some(&other.name) == name.as_ref()) {
            bail!(
                direct
                    .error(format!(
                        "`{}` is asked for from both `{}` and `{origin}`",
                        other.name, other.source
                    ))
                    .hint(
                        "name one place for it, under `[tool.uv.sources]` or in each requirement"
                    )
            );
        } else if others.iter().any(|other| other.layer == build.layer) {
            build.layer = format!("{}-{}-wheel", build.name, others.len());
        }
        let (build, _) = self.inspected(build).map_err(|mut error| {
            if let Some(diagnostic) = error.downcast_mut::<Diagnostic>() {
                // A generated layer has no line of its own.
                diagnostic.place = diagnostic
                    .place
                    .take()
                    .filter(|place| !place.span.is_empty())
                    .or(Some(direct.place().into()));
            }
            error
        })?;
        Ok(build)
    }

    fn inspect_sdist(
        &mut self,
        name: &str,
        version: &str,
        variant: &Variant,
    ) -> Result<(SourceBuild, Option<Metadata>)> {
        self.note_python(variant)?;
        let (build, files) =
            self.inspected(unread(name, Origin::Sdist { pypi: format!("{name}=={version}") }))?;
        Ok((build, files.recorded_metadata()))
    }

    fn note_python(&mut self, variant: &Variant) -> Result<()> {
        let start = self.locker.found.spec.start();
        let has_system = !self.contents.installers.is_empty();
        match self.contents.python {
            None if has_system => self.note_installed(variant, &self.locker.last.clone(), &start),
            _ => self.python(&start).map(drop),
        }
    }

    /// Learns the requirements of an sdist for the solver. A script that imports the framework is not run yet,
    /// since it would be the wrong one: what the sdist's maker recorded serves.
    pub(super) fn read_sdist(
        &mut self,
        name: &str,
        version: &str,
        variant: &Variant,
    ) -> Result<()> {
        let (build, recorded) = self.inspect_sdist(name, version, variant)?;
        let is_costly = !build.setup.matches.is_empty() || self.recipe_for(name, version).is_some();
        let build = match recorded {
            Some(Metadata { requires, .. }) if is_costly && !build.is_described() => {
                SourceBuild { requires, ..build }
            }
            _ => self.describe(build)?,
        };
        self.sdists.push(SourceBuild { version: version.into(), ..build });
        Ok(())
    }

    /// The build of an sdist by its own backend.
    pub(super) fn plain_build(
        &mut self,
        Package { name, version, .. }: &Package,
        variant: &Variant,
    ) -> Result<SourceBuild> {
        let is_it = |build: &SourceBuild| build.name == *name && build.version == *version;
        let known = self.sdists.iter().find(|build| is_it(build) && build.setup.matches.is_empty());
        if let Some(build) = known.filter(|_| self.recipe_for(name, version).is_none()) {
            return Ok(build.clone());
        }
        let (build, _) = self.inspect_sdist(name, version, variant)?;
        let build = SourceBuild { version: version.clone(), ..self.describe(build)? };
        self.sdists.retain(|other| !is_it(other));
        self.sdists.push(build.clone());
        Ok(build)
    }

    /// The build that a package of the image gets, unless its wheel will do.
    pub(super) fn build_for(
        &mut self,
        package: &Package,
        variant: &Variant,
    ) -> Result<Option<SourceBuild>> {
        let Package { name, version, repo, .. } = package;
        let recipe = self.recipe_for(name, version).map(|recipe| recipe.layer);
        let is_only_binary = asks(variant, Ecosystem::Pypi).any(|(_, ask)| {
            [name, ":all:"].iter().any(|listed| Ask::parse(ask) == Ask::OnlyBinary(listed))
        });
        let replaces_wheel =
            recipe.is_some_and(|layer| layer.automatic().replaces_wheel == Some(true));
        if repo != BUILT && (!replaces_wheel || is_only_binary || repo != PYPI) {
            return Ok(None);
        }
        self.note_python(variant)?;
        let Some(layer) = self.recipe_for(name, version).map(|recipe| recipe.layer.name.clone())
        else {
            return (repo == BUILT).then(|| self.plain_build(package, variant)).transpose();
        };
        let (build, recorded) = self.inspect_sdist(name, version, variant)?;
        let requires = recorded.map(|metadata| metadata.requires).unwrap_or_default();
        Ok(Some(by_recipe(SourceBuild { version: version.clone(), requires, ..build }, layer)))
    }

    /// A fork of a package that has a recipe is built by that recipe.
    pub(super) fn with_recipe(&self, build: SourceBuild) -> SourceBuild {
        let is_whole = build.source.folder().is_none()
            && !build.source.is_wheel()
            && build.source.subdirectory().is_empty();
        match self
            .recipe_for(&build.name, &build.version)
            .filter(|recipe| is_whole && recipe.variable.is_some())
        {
            Some(recipe) => by_recipe(
                SourceBuild { version: public_version(&build.version).into(), ..build },
                recipe.layer.name.clone(),
            ),
            None => build,
        }
    }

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

fn by_recipe(build: SourceBuild, layer: String) -> SourceBuild {
    SourceBuild {
        layer,
        has_recipe: true,
        setup: BuildSetup::default(),
        backend_requires: Vec::new(),
        ..build
    }
}
