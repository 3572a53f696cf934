//! Looks at the source of a package that is to be built, and finds what a lock knows of it already.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;

use super::Expander;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::ops::resolve::downloads;
use crate::packages::pypi::metadata::Metadata;
use crate::packages::pypi::source_files::{SourceFiles, digest_of};
use crate::recipe::spec::python::{Direct, Origin};
use crate::recipe::spec::{
    BuildSetup, Expansion, Location, Python, Source, SourceAddress, SourceBuild, Variant, Written,
};
use crate::sources::path::{Listing, PathSource, git_in};

/// Its editable packages compile when they are imported, which a read-only image cannot.
const NOT_EDITABLE: &str = "mesonpy";
/// A build whose files hold one of these takes its version from git.
const VERSION_FROM_GIT: [&str; 6] =
    ["setuptools_scm", "setuptools-scm", "hatch-vcs", "dynamic-versioning", "\"scm\"", "pbr"];

/// A source, as it is now.
pub struct Inspection {
    pub files: SourceFiles,
    /// Of a folder.
    pub listing: Option<Listing>,
    /// Of any other.
    digest: Digest,
    pub setup: BuildSetup,
}

impl Inspection {
    pub fn input(&self, build: &SourceBuild) -> Digest {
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
        reads: BTreeSet::new(),
        input: Digest::of(""),
        source,
    }
}

impl Expander<'_, '_> {
    pub(super) fn inspect(&mut self, build: &SourceBuild) -> Result<Inspection> {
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
    ) -> Result<PathBuf> {
        let locked = self.locker.source(variant, self.base, (layer, name), source)?;
        *digest = locked.digest;
        self.locker.attempts.sources.insert(locked.clone());
        let fetcher = &self.locker.context.fetcher;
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

    pub(super) fn inspect_sdist(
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
}
