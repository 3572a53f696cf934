//! Works out what a variant's Python packages add to it: a build for each that has no wheel, and the layers
//! that give those, and a GPU framework, what they need.
//!
//! The versions are chosen first, as the user's own tool would choose them. The layers then follow the
//! versions, and the variant is locked again with them, keeping those versions.

mod builds;
mod contents;
mod layers;
mod metadata;
mod source_inspection;

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use pep508_rs::MarkerTree;

use super::solver_errors::asks;
use super::{LockedVariant, Locker, Policy, repos};
use crate::base::diagnostic::{Diagnostic, Fault};
use crate::base::digest::Digest;
use crate::image::base_image::BaseImage;
use crate::packages::pypi::NeedsMetadata;
use crate::packages::pypi::metadata::Metadata;
use crate::recipe::lock::{BUILT, Lock, Package, Request};
use crate::recipe::spec::python::{Direct, Origin, marker_environment};
use crate::recipe::spec::{Catalogue, Ecosystem, Expansion, SourceBuild, Variant, Written};
use contents::Contents;

/// Runs the script of one layer of a variant so that it only reports on its package, given the build
/// requirements that it has. Returns the report.
pub type Probe<'a> = dyn Fn(&LockedVariant, &str, &[String]) -> Result<Vec<u8>> + 'a;

/// A solver that goes back through this many sdists will not find an answer.
const MAX_SDISTS: usize = 200;

pub struct Expander<'a, 'b> {
    locker: &'a mut Locker<'b>,
    written: &'a Variant,
    base: Option<&'a BaseImage>,
    catalogue: Catalogue,
    request: String,
    contents: Contents,
    /// Every sdist that has been read.
    sdists: Vec<SourceBuild>,
    /// The builds whose metadata is being read, outermost first.
    describing: Vec<Origin>,
}

impl Locker<'_> {
    /// The variant with all that solving adds to it, and its lock.
    pub(super) fn expand(
        &mut self,
        mut written: Variant,
        base: Option<&BaseImage>,
    ) -> Result<(Variant, Lock)> {
        if !written.has_python_packages() && written.target.is_none() {
            let lock = self.lock_as_it_is(&mut written, base, &[])?;
            return Ok((written, lock));
        }
        let catalogue = Catalogue::read(&self.found.project, written.target.as_ref())?;
        let request = request_of(&written, base)?;
        let (contents, sdists, describing) = Default::default();
        let mut expander = Expander {
            locker: self,
            written: &written,
            base,
            catalogue,
            request,
            contents,
            sdists,
            describing,
        };
        let (variant, mut lock) = match expander.as_locked()? {
            Some(locked) => locked,
            None => expander.work_out()?,
        };
        refuse_other_vendors(&variant, &lock)?;
        lock.expansions.extend((!variant.expansion.is_empty()).then(|| variant.expansion.clone()));
        Ok((variant, lock))
    }
}

/// Stands for all that an expansion follows from, but for the sources of its builds.
fn request_of(written: &Variant, base: Option<&BaseImage>) -> Result<String> {
    let mut requests = Vec::new();
    for ecosystem in Ecosystem::ALL {
        requests
            .push((Request::of(written, ecosystem, None), repos::requested(written, ecosystem)?));
    }
    let declared = written.layers.iter().map(|layer| {
        let direct: Vec<_> = layer.declared.direct.iter().map(|direct| &direct.value).collect();
        let origins: Vec<_> =
            layer.declared.origins.iter().map(|(name, origin)| (name, &origin.value)).collect();
        (direct, origins, &layer.declared.build_requires)
    });
    let declared: Vec<_> = declared
        .filter(|(direct, origins, more)| direct.len() + origins.len() + more.len() > 0)
        .collect();
    let vendor = written.target.as_ref().map(|target| target.vendor().name());
    let runtime = written.newest_runtime().map(|release| release.to_string());
    Ok(Digest::of_value(&(
        requests,
        declared,
        vendor,
        &written.without,
        runtime,
        base.map(|base| base.image.digest()),
    ))
    .short())
}

impl Expander<'_, '_> {
    fn evaluate(&self, expansion: &Expansion) -> Result<Variant> {
        let Locker { found, selection, .. } = &*self.locker;
        found.spec.expand(self.written, expansion, selection, (&found.project, &self.catalogue))
    }

    /// `None` if the lock has no expansion that still holds.
    fn as_locked(&mut self) -> Result<Option<(Variant, Lock)>> {
        let Locker { old, new, policy, .. } = &*self.locker;
        let kept = old.expansions.iter().filter(|_| !matches!(policy, Policy::Update(_)));
        let expansion = new
            .expansions
            .iter()
            .chain(kept)
            .find(|expansion| expansion.request == self.request)
            .cloned();
        let has_direct = self.written.layers.iter().any(|layer| !layer.declared.direct.is_empty());
        let expansion = match expansion {
            Some(expansion) => self.refreshed(expansion)?,
            None if *policy == Policy::Frozen && !has_direct => Some(Expansion::default()),
            None => None,
        };
        let Some(expansion) = expansion else {
            self.locker.allow_change(false, "the project's packages or its build files changed")?;
            return Ok(None);
        };
        let mut variant = self.evaluate(&expansion)?;
        let metadata = metadata_of(&expansion.builds);
        // A layer that was added may have changed since, and ask for more.
        match self.locker.lock_as_it_is(&mut variant, self.base, &metadata) {
            Err(error) if error.is::<NeedsMetadata>() => Ok(None),
            Ok(lock) if !unbuilt(&variant, &lock).is_empty() => Ok(None),
            lock => Ok(Some((variant, lock?))),
        }
    }

    fn work_out(&mut self) -> Result<(Variant, Lock)> {
        let (variant, lock, direct) = self.choose()?;
        let chosen =
            variant.layers.iter().filter_map(|layer| lock.pypi.first()?.installs.get(&layer.name));
        let chosen: BTreeSet<_> = chosen.flatten().cloned().collect();
        let mut builds = Vec::new();
        for build in direct {
            builds.push(self.with_recipe(build));
        }
        for package in chosen
            .iter()
            .filter(|package| variant.wheel_build(&package.name, &package.version).is_none())
        {
            builds.extend(self.build_for(package, &variant)?);
        }
        if builds.is_empty() && self.assemble(&[]).is_empty() {
            return Ok((variant, lock));
        }
        self.complete(builds, None)
    }

    /// Solves for what the user wrote, with no layer added. Returns the builds of its direct requirements too.
    fn choose(&mut self) -> Result<(Variant, Lock, Vec<SourceBuild>)> {
        let mut direct: Vec<SourceBuild> = Vec::new();
        let mut constraints = Vec::new();
        let mut unconstrained = None;
        loop {
            let mut variant = self.evaluate(&self.sketch(&direct, &constraints))?;
            if let Some(next) = self.next_direct(&variant)? {
                let build = self.inspect_direct(&next, &direct)?;
                // One that imports the framework has to wait until that is chosen.
                let must_wait = !build.setup.matches.is_empty();
                direct.push(if must_wait { build } else { self.describe(build)? });
                continue;
            }
            let lock = match (self.solve(&mut variant), unconstrained.take()) {
                // The project pins a version, and the version stays.
                (Err(error), Some(earlier))
                    if error
                        .downcast_ref::<Diagnostic>()
                        .is_some_and(|diagnostic| diagnostic.fault == Fault::BadInput) =>
                {
                    constraints.pop();
                    let (earlier, lock) = earlier;
                    variant = earlier;
                    self.warn_of_driver();
                    lock
                }
                (lock, _) => {
                    let lock = lock?;
                    self.note_contents(&variant, &lock)?;
                    if let Some(limit) = self.limit().filter(|limit| !constraints.contains(limit)) {
                        constraints.push(limit);
                        unconstrained = Some((variant, lock));
                        continue;
                    }
                    lock
                }
            };
            self.locker.last = lock.clone();
            match direct.iter().position(|build| !build.is_described()) {
                Some(number) => direct[number] = self.describe(direct[number].clone())?,
                None => return Ok((variant, lock, direct)),
            }
        }
    }

    /// A direct requirement that holds for this image and has no build yet.
    fn next_direct(&mut self, variant: &Variant) -> Result<Option<Written<Direct>>> {
        let all = variant.layers.iter().flat_map(|layer| &layer.declared.direct);
        for direct in
            all.filter(|direct| variant.expansion.build_of(&direct.value.origin).is_none())
        {
            let markers = marker_environment(&self.python(direct)?);
            let marker =
                direct.value.marker.as_deref().and_then(|marker| marker.parse::<MarkerTree>().ok());
            if marker.is_none_or(|marker| marker.evaluate(&markers, &[])) {
                return Ok(Some(direct.clone()));
            }
        }
        Ok(None)
    }

    /// Locks `variant`, reading each sdist that uv cannot.
    fn solve(&mut self, variant: &mut Variant) -> Result<Lock> {
        loop {
            let error =
                match self.locker.lock_as_it_is(variant, self.base, &metadata_of(&self.sdists)) {
                    Err(error) if error.is::<NeedsMetadata>() && self.sdists.len() < MAX_SDISTS => {
                        error
                    }
                    locked => return locked,
                };
            let NeedsMetadata { name, version } =
                error.downcast_ref().expect("it was just seen to be");
            if self.sdists.iter().any(|known| known.name == *name && known.version == *version) {
                return Err(error);
            }
            self.read_sdist(name, version, variant)?;
        }
    }

    /// Locks the variant with `builds`, and with a build for each further sdist that those bring in. With a
    /// `focus`, only that one's layer is locked.
    fn complete(
        &mut self,
        mut builds: Vec<SourceBuild>,
        focus: Option<&str>,
    ) -> Result<(Variant, Lock)> {
        loop {
            let mut variant = self.evaluate(&self.assemble(&builds))?;
            self.keep_used_variables(&mut variant);
            if let Some(focus) = focus {
                variant.narrow_to(
                    focus,
                    &builds.iter().map(|build| build.layer.as_str()).collect::<Vec<_>>(),
                );
            }
            let lock = self.solve(&mut variant)?;
            let more = unbuilt(&variant, &lock);
            if more.is_empty() {
                return Ok((variant, lock));
            }
            for package in more {
                let mut build = self.plain_build(&package, &variant)?;
                if builds.iter().any(|other| other.layer == build.layer) {
                    build.layer =
                        format!("{}-{}-wheel", build.name, build.version.replace('!', "_"));
                }
                builds.push(build);
            }
        }
    }
}

fn metadata_of(builds: &[SourceBuild]) -> Vec<Metadata> {
    let sdists = builds.iter().filter(|build| !build.is_direct());
    let metadata = sdists.map(|build| Metadata {
        name: build.name.clone(),
        version: build.version.clone(),
        requires: build.requires.clone(),
        requires_python: None,
    });
    metadata.collect()
}

/// The packages of `lock` that have neither a wheel nor a build.
fn unbuilt(variant: &Variant, lock: &Lock) -> BTreeSet<Package> {
    let built = lock.packages(Ecosystem::Pypi).filter(|package| package.repo == BUILT);
    built
        .filter(|package| variant.wheel_build(&package.name, &package.version).is_none())
        .cloned()
        .collect()
}

fn refuse_other_vendors(variant: &Variant, lock: &Lock) -> Result<()> {
    let Some(target) = &variant.target else { return Ok(()) };
    for ecosystem in [Ecosystem::Conda, Ecosystem::Pypi] {
        let installs = lock
            .resolutions(ecosystem)
            .iter()
            .flat_map(|resolution| resolution.installs.values().flatten());
        let refused: Vec<_> = installs
            .filter(|package| variant.gpu_rules.refuses(ecosystem, &package.name))
            .collect();
        let ask_for = |package: &Package| {
            asks(variant, ecosystem).find(|(_, ask)| ecosystem.package_in(ask) == package.name)
        };
        let Some(package) =
            refused.iter().find(|package| ask_for(package).is_some()).or(refused.first())
        else {
            continue;
        };
        let name = &package.name;
        let error = Diagnostic::bad_input(format!(
            "`{name}` works only with another vendor's GPUs, and not on {target}"
        ));
        let remedy = |name: &str| {
            format!(
                "add `when.{}.without = [\"{}:{name}\"]` to the spec",
                target.vendor().name(),
                ecosystem.name()
            )
        };
        bail!(match ask_for(package) {
            Some((_, ask)) =>
                error.at(&ask.place()).hint(format!("to leave it out, {}", remedy(name))),
            None => error.hint(format!(
                "another package requires it; to leave that one out, {}",
                remedy("NAME")
            )),
        });
    }
    Ok(())
}
