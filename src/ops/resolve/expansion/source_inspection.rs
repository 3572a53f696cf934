//! Inspects the source of a package that is to be built, and reuses what a lock knows of it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;

use super::Expander;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::ops::resolve::downloads;
use crate::packages::pypi::metadata::Metadata;
use crate::packages::pypi::source_files::SourceFiles;
use crate::recipe::spec::python::{DirectRequirement, Origin};
use crate::recipe::spec::{
    BuildSetup, Expansion, Location, Python, Source, SourceAddress, SourceBuild, Spanned, Variant,
};
use crate::sources::path::{Listing, PathSource, git_output};

/// This backend's editable packages compile when they are imported, which fails in a read-only
/// image.
const NON_EDITABLE_BACKEND: &str = "mesonpy";
/// A build whose files contain one of these words takes its version from git.
const VERSION_FROM_GIT: [&str; 6] =
    ["setuptools_scm", "setuptools-scm", "hatch-vcs", "dynamic-versioning", "\"scm\"", "pbr"];

/// What was found in a source's current files.
pub struct Inspection {
    pub files: SourceFiles,
    /// The source's files, if the source is a folder.
    pub listing: Option<Listing>,
    /// The source's digest, if the source is not a folder.
    digest: Digest,
    pub setup: BuildSetup,
}

impl Inspection {
    /// Returns a digest of the files on which the metadata of `build` depends.
    pub fn input_digest(&self, build: &SourceBuild) -> Digest {
        let Some(listing) = &self.listing else { return self.digest };
        // A build file that is new counts too.
        let paths = &build.reads | &self.files.build_inputs(&[]);
        // A link that leads nowhere has no content.
        let content = |path: &str| {
            let disk_path = listing.get(path.as_bytes().as_bstr())?;
            std::fs::File::open(disk_path).and_then(Digest::from_reader).ok()
        };
        let contents: Vec<_> = paths.iter().map(|path| (path, content(path))).collect();
        Digest::from_value(&contents)
    }
}

/// Returns the version in the nearest tag of the checkout at `folder`.
fn version_from_git(folder: &Path) -> Option<String> {
    let tag = git_output(folder, &["describe", "--tags", "--abbrev=0", "--match=*[0-9]*"])?;
    Some(tag.trim().to_str_lossy().trim_start_matches(|c: char| !c.is_ascii_digit()).to_owned())
}

/// Returns a build of which nothing is known yet but its name and its source.
fn new_build(name: &str, source: Origin) -> SourceBuild {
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
        input: Digest::from_content(""),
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
        let variant = self.evaluate(&self.bare_expansion(std::slice::from_ref(&bare), &[]))?;
        let (name, source) = variant
            .layer(&bare.layer)
            .and_then(|layer| layer.sources().next())
            .context("it has no source")?;
        let setup = BuildSetup::default();
        let mut inspection = match &source.value {
            SourceAddress::Path { location: Location::Disk(folder), selection, .. }
                if folder.is_dir() =>
            {
                let listing = PathSource::list(source, folder, selection)?;
                let files = SourceFiles::from_folder(&listing)?;
                Inspection {
                    files,
                    listing: Some(listing),
                    digest: Digest::from_content(""),
                    setup,
                }
            }
            _ => {
                let (file, digest) = self.fetch_source(&variant, &bare.layer, name, source)?;
                let files = if build.source.is_wheel() {
                    SourceFiles::default()
                } else {
                    SourceFiles::from_archive(&file, build.source.subdirectory())?
                };
                Inspection { files, listing: None, digest, setup }
            }
        };
        if build.source.is_wheel() {
            return Ok(inspection);
        }
        let extra_requires: Vec<_> = self
            .written
            .layers
            .iter()
            .filter_map(|layer| layer.declared.build_requires.get(&build.name))
            .flatten()
            .cloned()
            .collect();
        inspection.setup = inspection.files.build_setup(&self.catalogue, &extra_requires)?;
        if let SourceAddress::Path { location, .. } = &source.value
            && inspection.listing.is_some()
            && inspection.files.mentions(&VERSION_FROM_GIT)
        {
            // A copy with no history keeps the version that was locked.
            let version = version_from_git(location.path()).or_else(|| {
                self.locked_builds(&build.source)
                    .find_map(|(_, old)| old.setup.tagged_version.clone())
            });
            inspection.setup.tagged_version = Some(version.unwrap_or("0".into()));
        }
        Ok(inspection)
    }

    /// Locks and fetches a source that is one file. Returns the file's path and its digest.
    fn fetch_source(
        &mut self,
        variant: &Variant,
        layer: &str,
        name: &str,
        source: &Source,
    ) -> Result<(PathBuf, Digest)> {
        let locked = self.locker.lock_source(variant, self.base, layer, name, source)?;
        self.locker.solved.sources.insert(locked.clone());
        if let SourceAddress::Path { location, .. } = &source.value {
            return Ok((location.path().into(), locked.digest));
        }
        let fetcher = &self.locker.context.fetcher;
        fetcher.fetch_all(downloads::source_download(variant, source, &locked)?.as_slice())?;
        Ok((fetcher.store.blob_path(locked.digest), locked.digest))
    }

    /// Returns the builds of `source` in the new lock and in the old one.
    fn locked_builds(&self, source: &Origin) -> impl Iterator<Item = (&Expansion, &SourceBuild)> {
        let expansions = self.locker.new.expansions.iter().chain(&self.locker.old.expansions);
        expansions.filter_map(move |expansion| Some((expansion, expansion.build_for(source)?)))
    }

    /// Fills in the setup of `build`. Its metadata is taken from a lock, if that was read from the
    /// same files for the same Python.
    fn with_inspection(&mut self, build: SourceBuild) -> Result<(SourceBuild, SourceFiles)> {
        let inspection = self
            .inspect(&build)
            .with_context(|| format!("cannot read the package at `{}`", build.source))?;
        let minor_version =
            |python: &Python| python.version.split('.').take(2).collect::<Vec<_>>().join(".");
        let python = self.contents.python.as_ref().map(minor_version);
        let known = self.locked_builds(&build.source).find(|(expansion, old)| {
            !old.has_recipe
                && python == Some(minor_version(&expansion.python))
                && old.input == inspection.input_digest(old)
                && old.setup.build_requires == inspection.setup.build_requires
                && old.setup.tagged_version == inspection.setup.tagged_version
        });
        let build = match known {
            Some((_, old)) => SourceBuild { layer: build.layer, ..old.clone() },
            None => SourceBuild {
                input: inspection.digest,
                editable: build.editable && inspection.setup.backend != NON_EDITABLE_BACKEND,
                ..build
            },
        };
        Ok((SourceBuild { setup: inspection.setup, ..build }, inspection.files))
    }

    pub(super) fn inspect_direct(
        &mut self,
        direct: &Spanned<DirectRequirement>,
        others: &[SourceBuild],
    ) -> Result<SourceBuild> {
        let DirectRequirement { name, origin, .. } = &direct.value;
        let mut build =
            new_build(&name.clone().unwrap_or_else(|| origin.likely_name()), origin.clone());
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
        }
        if others.iter().any(|other| other.layer == build.layer) {
            build.layer = format!("{}-{}-wheel", build.name, others.len());
        }
        let (build, _) = self.with_inspection(build).map_err(|mut error| {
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
        self.ensure_python(variant)?;
        let (build, files) = self.with_inspection(new_build(
            name,
            Origin::Sdist { pypi: format!("{name}=={version}") },
        ))?;
        Ok((build, files.recorded_metadata()))
    }
}
