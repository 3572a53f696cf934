//! Works out what a variant's Python packages add to it: a build for each that has no wheel, and
//! the layers that give those, and a GPU framework, what they need.
//!
//! The versions are chosen first, as the user's own tool would choose them. The layers then follow
//! the versions, and the variant is locked again with them, keeping those versions.

mod automatic_layers;
mod build_backend;
mod driver_limit;
mod image_contents;
mod source_builds;
mod source_inspection;
mod vendor_check;

use std::collections::BTreeSet;

use anyhow::Result;

use super::{LockPolicy, LockedVariant, Locker, project_hashes, repos};
use crate::base::diagnostic::{Diagnostic, ErrorCategory};
use crate::base::digest::Digest;
use crate::image::base_image::BaseImage;
use crate::packages::pypi::NeedsMetadata;
use crate::packages::pypi::metadata::Metadata;
use crate::recipe::lock::{BUILT, Lock, Package, Request};
use crate::recipe::spec::python::{DirectRequirement, Origin, marker_environment, parse_marker};
use crate::recipe::spec::{Catalogue, Ecosystem, Expansion, SourceBuild, Spanned, Variant};
use image_contents::ImageContents;

/// Runs a layer's script so that it only reports its package's metadata, and returns that report.
/// The arguments are the variant, the layer's name and the build requirements that it has so far.
pub type MetadataProbe<'a> = dyn Fn(&LockedVariant, &str, &[String]) -> Result<Vec<u8>> + 'a;

/// A solver that backtracks through this many sdists will not find a solution.
const MAX_SDISTS: usize = 200;

/// Works out the expansion of one variant.
pub struct Expander<'a, 'b> {
    locker: &'a mut Locker<'b>,
    /// The variant as the user wrote it.
    written: &'a Variant,
    base: Option<&'a BaseImage>,
    catalogue: Catalogue,
    /// The digest by which a lock recognizes this expansion.
    request: String,
    contents: ImageContents,
    /// Every sdist that has been read.
    sdists: Vec<SourceBuild>,
    /// The builds whose metadata is being read, outermost first.
    in_progress: Vec<Origin>,
}

impl Locker<'_> {
    /// Returns the variant with all that solving adds to it, and its lock.
    pub(super) fn expand(
        &mut self,
        mut written: Variant,
        base: Option<&BaseImage>,
    ) -> Result<(Variant, Lock)> {
        if !written.has_python_packages() && written.target.is_none() {
            let lock = self.lock_layers(&mut written, base, &[])?;
            return Ok((written, lock));
        }
        let catalogue = Catalogue::read(&self.found.project, written.target.as_ref())?;
        let request = request_digest(&written, base)?;
        let mut expander = Expander {
            locker: self,
            written: &written,
            base,
            catalogue,
            request,
            contents: ImageContents::default(),
            sdists: Vec::new(),
            in_progress: Vec::new(),
        };
        let (variant, mut lock) = match expander.reuse_locked()? {
            Some(locked) => locked,
            None => expander.expand_from_scratch()?,
        };
        vendor_check::check_packages(&variant, &lock)?;
        project_hashes::check(&variant, &lock)?;
        if !variant.expansion.is_empty() {
            lock.expansions.insert(variant.expansion.clone());
        }
        Ok((variant, lock))
    }
}

/// Returns a digest of all that an expansion depends on, except the sources of its builds.
fn request_digest(written: &Variant, base: Option<&BaseImage>) -> Result<String> {
    let mut requests = Vec::new();
    for ecosystem in Ecosystem::ALL {
        requests.push((
            Request::from_variant(written, ecosystem, None),
            repos::requested(written, ecosystem)?,
        ));
    }
    let declared = written.layers.iter().map(|layer| {
        let direct: Vec<_> = layer.declared.direct.iter().map(|direct| &direct.value).collect();
        let origins: Vec<_> =
            layer.declared.origins.iter().map(|(name, origin)| (name, &origin.value)).collect();
        (direct, origins, &layer.declared.build_requires)
    });
    let declared: Vec<_> = declared
        .filter(|(direct, origins, build_requires)| {
            !(direct.is_empty() && origins.is_empty() && build_requires.is_empty())
        })
        .collect();
    let vendor = written.target.as_ref().map(|target| target.vendor().name());
    let runtime = written.newest_runtime().map(|release| release.to_string());
    let base = base.map(|base| base.image.digest());
    Ok(Digest::from_value(&(requests, declared, vendor, &written.without, runtime, base)).short())
}

impl Expander<'_, '_> {
    fn evaluate(&self, expansion: &Expansion) -> Result<Variant> {
        let Locker { found, selection, .. } = &*self.locker;
        found.spec.expand(self.written, expansion, selection, &found.project, &self.catalogue)
    }

    /// Locks the variant with the lock's expansion. Returns `None` if that is missing or outdated.
    fn reuse_locked(&mut self) -> Result<Option<(Variant, Lock)>> {
        let Locker { old, new, policy, .. } = &*self.locker;
        let kept = old.expansions.iter().filter(|_| !matches!(policy, LockPolicy::Update(_)));
        let expansion = new
            .expansions
            .iter()
            .chain(kept)
            .find(|expansion| expansion.request == self.request)
            .cloned();
        let has_direct = self.written.layers.iter().any(|layer| !layer.declared.direct.is_empty());
        let expansion = match expansion {
            Some(expansion) => self.refresh(expansion)?,
            None if *policy == LockPolicy::Locked && !has_direct => Some(Expansion::default()),
            None => None,
        };
        let Some(expansion) = expansion else {
            self.locker
                .ensure_lock_may_change("the project's packages or its build files changed")?;
            return Ok(None);
        };
        let mut variant = self.evaluate(&expansion)?;
        let metadata = sdist_metadata(&expansion.builds);
        // A layer that was added may have changed since, and require more.
        match self.locker.lock_layers(&mut variant, self.base, &metadata) {
            Err(error) if error.is::<NeedsMetadata>() => Ok(None),
            Ok(lock) if !missing_builds(&variant, &lock).is_empty() => Ok(None),
            lock => Ok(Some((variant, lock?))),
        }
    }

    fn expand_from_scratch(&mut self) -> Result<(Variant, Lock)> {
        let (variant, lock, direct) = self.choose_versions()?;
        let chosen =
            variant.layers.iter().filter_map(|layer| lock.pypi.first()?.installs.get(&layer.name));
        let chosen: BTreeSet<_> = chosen.flatten().cloned().collect();
        let mut builds: Vec<_> = direct.into_iter().map(|build| self.apply_recipe(build)).collect();
        for package in &chosen {
            if variant.wheel_build(&package.name, &package.version).is_none() {
                builds.extend(self.build_for(package, &variant)?);
            }
        }
        if builds.is_empty() && self.full_expansion(&[]).is_empty() {
            return Ok((variant, lock));
        }
        self.lock_with_builds(builds, None)
    }

    /// Solves for what the user wrote, with no layer added. Returns the builds of its direct
    /// requirements too.
    fn choose_versions(&mut self) -> Result<(Variant, Lock, Vec<SourceBuild>)> {
        let mut direct: Vec<SourceBuild> = Vec::new();
        let mut constraints = Vec::new();
        let mut unconstrained = None;
        loop {
            let mut variant = self.evaluate(&self.bare_expansion(&direct, &constraints))?;
            if let Some(next) = self.next_direct(&variant)? {
                let build = self.inspect_direct(&next, &direct)?;
                // A build that imports the framework cannot run until the framework is chosen.
                let must_wait = !build.setup.matches.is_empty();
                direct.push(if must_wait { build } else { self.read_metadata(build)? });
                continue;
            }
            let lock = match (self.solve(&mut variant), unconstrained.take()) {
                // The project pins a version that the driver's constraint excludes. The pin wins.
                (Err(error), Some((earlier_variant, earlier_lock))) if is_bad_input(&error) => {
                    constraints.pop();
                    variant = earlier_variant;
                    self.warn_about_driver();
                    earlier_lock
                }
                (result, _) => {
                    let lock = result?;
                    self.update_contents(&variant, &lock)?;
                    if let Some(constraint) = self.driver_constraint()
                        && !constraints.contains(&constraint)
                    {
                        constraints.push(constraint);
                        unconstrained = Some((variant, lock));
                        continue;
                    }
                    lock
                }
            };
            self.locker.previous = lock.clone();
            match direct.iter().position(|build| !build.has_metadata()) {
                Some(number) => direct[number] = self.read_metadata(direct[number].clone())?,
                None => return Ok((variant, lock, direct)),
            }
        }
    }

    /// Finds a direct requirement whose marker matches this image, and that has no build yet.
    fn next_direct(&mut self, variant: &Variant) -> Result<Option<Spanned<DirectRequirement>>> {
        let all = variant.layers.iter().flat_map(|layer| &layer.declared.direct);
        for direct in
            all.filter(|direct| variant.expansion.build_for(&direct.value.origin).is_none())
        {
            let markers = marker_environment(&self.python_version(direct)?);
            let marker =
                direct.value.marker.as_deref().and_then(|marker| parse_marker(marker).ok());
            if marker.is_none_or(|marker| marker.evaluate(&markers, &[])) {
                return Ok(Some(direct.clone()));
            }
        }
        Ok(None)
    }

    /// Locks `variant`, reading each sdist that uv cannot.
    fn solve(&mut self, variant: &mut Variant) -> Result<Lock> {
        loop {
            let metadata = sdist_metadata(&self.sdists);
            let error = match self.locker.lock_layers(variant, self.base, &metadata) {
                Ok(lock) => return Ok(lock),
                Err(error) => error,
            };
            let Some(NeedsMetadata { name, version }) = error.downcast_ref() else {
                return Err(error);
            };
            let was_read =
                self.sdists.iter().any(|read| read.name == *name && read.version == *version);
            if was_read || self.sdists.len() >= MAX_SDISTS {
                return Err(error);
            }
            self.read_sdist(name, version, variant)?;
        }
    }

    /// Locks the variant with `builds`, and with a build for each further sdist that those bring
    /// in. If `only_layer` is given, the variant is narrowed to what that layer needs.
    fn lock_with_builds(
        &mut self,
        mut builds: Vec<SourceBuild>,
        only_layer: Option<&str>,
    ) -> Result<(Variant, Lock)> {
        loop {
            let mut variant = self.evaluate(&self.full_expansion(&builds))?;
            self.prune_expansion(&mut variant);
            if let Some(layer) = only_layer {
                let build_layers: Vec<_> =
                    builds.iter().map(|build| build.layer.as_str()).collect();
                variant.narrow_to(layer, &build_layers);
            }
            let lock = self.solve(&mut variant)?;
            let missing = missing_builds(&variant, &lock);
            if missing.is_empty() {
                return Ok((variant, lock));
            }
            for package in missing {
                let mut build = self.backend_build(&package, &variant)?;
                if builds.iter().any(|other| other.layer == build.layer) {
                    build.layer =
                        format!("{}-{}-wheel", build.name, build.version.replace('!', "_"));
                }
                builds.push(build);
            }
        }
    }
}

fn is_bad_input(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<Diagnostic>()
        .is_some_and(|diagnostic| diagnostic.category == ErrorCategory::BadInput)
}

fn sdist_metadata(builds: &[SourceBuild]) -> Vec<Metadata> {
    let sdists = builds.iter().filter(|build| !build.is_direct());
    let metadata = sdists.map(|build| Metadata {
        name: build.name.clone(),
        version: build.version.clone(),
        requires: build.requires.clone(),
        requires_python: None,
    });
    metadata.collect()
}

/// Returns the packages of `lock` that have neither a wheel nor a build.
fn missing_builds(variant: &Variant, lock: &Lock) -> BTreeSet<Package> {
    let built = lock.packages(Ecosystem::Pypi).filter(|package| package.repo == BUILT);
    built
        .filter(|package| variant.wheel_build(&package.name, &package.version).is_none())
        .cloned()
        .collect()
}
