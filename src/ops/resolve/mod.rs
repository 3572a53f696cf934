//! Locking: from a spec to variants whose every input is known by hash, and to the lock's file.

mod closures;
mod downloads;
mod expand;
mod packages;
pub mod provenance;
mod python;
mod repos;
mod required_hosts;
mod solver_errors;
mod sources;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

pub use expand::Probe;

use crate::base::diagnostic::Diagnostic;
use crate::base::event::Event;
use crate::image::base_image::{BaseImage, Pin};
use crate::image::outputs::file_stem;
use crate::net::fetch::Needs;
use crate::ops::Context;
use crate::packages::pypi::metadata::Metadata;
use crate::recipe::lock::{Change, Lock, LockedImage};
use crate::recipe::spec::{Ecosystem, Location, Selection, Variant};
use crate::sources::file_set::FileSet;
use crate::system::atomic_file;
use crate::system::project::{FoundSpec, read_lock};

/// What `--update` calls the base image.
const BASE: &str = "base";

/// What may change in the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy<'a> {
    /// Nothing: a stale lock is an error.
    Frozen,
    /// What the spec's changes demand.
    AsNeeded,
    /// These packages and sources too, or everything if none is named.
    Update(&'a [String]),
}

impl Policy<'_> {
    fn updates(self, name: &str) -> bool {
        matches!(self, Self::Update(names) if names.is_empty() || names.iter().any(|it| it == name))
    }
}

pub struct LockedVariant {
    pub variant: Variant,
    pub lock: Lock,
    pub base: Option<BaseImage>,
    /// What its image carries in [`provenance::FOLDER`].
    pub record: FileSet,
}

pub struct Resolved {
    /// The selected ones.
    pub variants: Vec<LockedVariant>,
    /// The lock files that hold them.
    pub files: Vec<LockFile>,
}

pub struct LockFile {
    pub path: PathBuf,
    pub lock: Lock,
    /// Whether it differs from the lock that was found.
    pub changed: bool,
    /// Empty if none was found.
    pub changes: Vec<Change>,
}

impl Resolved {
    pub fn save(&self, context: &Context<'_>) -> Result<()> {
        for file in self.files.iter().filter(|file| file.changed) {
            atomic_file::write(&file.path, file.lock.to_string().as_bytes())?;
            context.observer.notify(Event::Note(&format!("Wrote {}", file.path.display())));
        }
        Ok(())
    }
}

/// Locks the selected variants, and writes nothing.
///
/// `--set`, `--without` and unlisted targets start from the spec's lock and never change it: each such variant
/// has a lock of its own in `out`, under `name`.
pub fn resolve(
    context: &Context<'_>,
    found: &FoundSpec,
    selection: &Selection,
    policy: Policy<'_>,
    (out, name): (&Path, &str),
    probe: &Probe<'_>,
) -> Result<Resolved> {
    let Selection { targets, variables, without } = selection;
    let is_selected = |variant: &Variant| {
        targets.is_empty() || variant.target.as_ref().is_some_and(|it| targets.contains(it))
    };
    let variants = found.spec.variants(selection, &found.project)?;
    let (selected, others): (Vec<_>, Vec<_>) = variants.into_iter().partition(is_selected);
    let found_lock = found.lock()?;
    let start = found_lock.clone().map_or_else(|| found.inherited_lock(), |own| Ok(Some(own)))?;
    let old = start.clone().unwrap_or_default();
    match policy {
        Policy::Update(names) => check_names(names, &old)?,
        Policy::Frozen if start.is_none() => bail!(stale("the spec has none")),
        _ => {}
    }
    let is_as_written = variables.is_empty()
        && without.is_empty()
        && targets.iter().all(|it| found.spec.targets.contains(it));
    let variant_lock = |variant: &Variant| {
        out.join(format!("{}.variant.lock", file_stem(name, variant.target.as_ref())))
    };
    if start.is_none() {
        let mut needs = Needs::new();
        let others = others.iter().filter(|_| is_as_written);
        (selected.iter().filter(|it| is_as_written || !variant_lock(it).exists()))
            .chain(others)
            .try_for_each(|it| required_hosts::to_lock(&context.fetcher, it, &mut needs))?;
        context.fetcher.require(&needs)?;
    }
    let mut locker = Locker {
        context,
        found,
        selection,
        policy,
        probe,
        old: old.clone(),
        new: Lock::default(),
        attempts: Lock::default(),
        last: Lock::default(),
    };
    let mut resolved = Resolved { variants: Vec::new(), files: Vec::new() };

    if is_as_written {
        resolved.variants =
            selected.into_iter().map(|variant| locker.lock(variant)).collect::<Result<_>>()?;
        // The lock in an image or a bundle holds only some variants, and is enough for those.
        if others.is_empty() || Lock::union([&old, &locker.new]) != old || found_lock.is_none() {
            let others: Vec<_> =
                others.into_iter().map(|variant| locker.lock(variant)).collect::<Result<_>>()?;
            found.spec.check_usage(
                selection,
                resolved.variants.iter().chain(&others).map(|locked| &locked.variant),
            )?;
            let changed = found_lock.as_ref() != Some(&locker.new);
            locker.allow_change(
                !changed || found_lock.is_none(),
                "it holds what the spec no longer asks for",
            )?;
            resolved.files.push(LockFile {
                path: found.lock_path.clone(),
                changes: start.map(|old| locker.new.changes_since(&old)).unwrap_or_default(),
                lock: locker.new,
                changed,
            });
        }
        return Ok(resolved);
    }
    for variant in selected {
        let path = variant_lock(&variant);
        let own = read_lock(Location::Disk(path.clone()))?;
        locker.old = old.clone().or(own.clone().unwrap_or_default());
        let variant = locker.lock(variant)?;
        let changed = own.as_ref() != Some(&variant.lock);
        resolved.files.push(LockFile {
            path,
            lock: variant.lock.clone(),
            changed,
            changes: Vec::new(),
        });
        resolved.variants.push(variant);
    }
    found.spec.check_usage(
        selection,
        resolved.variants.iter().map(|locked| &locked.variant).chain(&others),
    )?;
    Ok(resolved)
}

fn check_names(names: &[String], lock: &Lock) -> Result<()> {
    let packages = Ecosystem::ALL.into_iter().flat_map(|ecosystem| lock.packages(ecosystem));
    let known: std::collections::BTreeSet<_> =
        packages.map(|it| &it.name).chain(lock.sources.iter().map(|it| &it.name)).collect();
    match names.iter().find(|name| !known.contains(name) && *name != BASE) {
        Some(name) => bail!(Diagnostic::unknown("locked package or source", name, known)),
        None => Ok(()),
    }
}

fn stale(reason: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("the lock is out of date, and `--locked` is set: {reason}"))
        .hint("run `imgbuild lock` on the spec, or leave `--locked` out")
}

struct Locker<'a> {
    context: &'a Context<'a>,
    found: &'a FoundSpec,
    selection: &'a Selection,
    policy: Policy<'a>,
    probe: &'a Probe<'a>,
    old: Lock,
    /// What this run has locked so far. Variants with equal requests share it.
    new: Lock,
    /// Every answer that was had on the way to that, so that no question is asked twice.
    attempts: Lock,
    /// The answers from which the variant at hand goes on.
    last: Lock,
}

impl Locker<'_> {
    fn lock(&mut self, written: Variant) -> Result<LockedVariant> {
        self.last = Lock::default();
        let base = self.base(&written)?;
        let (variant, lock) = self.expand(written, base.as_ref())?;
        let is_new = !lock.pypi.is_subset(&self.old.pypi) || !lock.conda.is_subset(&self.old.conda);
        for departure in variant.departures.iter().filter(|_| is_new) {
            let target = variant.target.as_ref().map_or("this image".into(), ToString::to_string);
            self.context.observer.notify(Event::Note(&format!("For {target}: {departure}")));
        }
        self.new = Lock::union([&self.new, &lock]);
        Ok(LockedVariant {
            record: provenance::record(self.found, &variant, &lock)?,
            variant,
            lock,
            base,
        })
    }

    /// Locks the base image, and the packages on which Python's wheels lie.
    fn lock_system(&mut self, variant: &Variant, base: Option<&BaseImage>) -> Result<Lock> {
        let mut lock = Lock::default();
        let image = variant.base_image.as_ref().zip(base);
        lock.images.extend(image.map(|(written, base)| LockedImage {
            reference: written.value.clone(),
            digest: base.root,
        }));
        self.allow_change(lock.images.is_subset(&self.old.images), "the base image changed")?;
        lock.deb.extend(self.packages(Ecosystem::Deb, variant, base, &lock, &[])?);
        self.attempts.deb.extend(lock.deb.clone());
        lock.conda.extend(self.packages(Ecosystem::Conda, variant, base, &lock, &[])?);
        self.attempts.conda.extend(lock.conda.clone());
        Ok(lock)
    }

    /// Locks just the layers that `variant` has. `sdists` are those whose metadata is known.
    fn lock_as_it_is(
        &mut self,
        variant: &mut Variant,
        base: Option<&BaseImage>,
        sdists: &[Metadata],
    ) -> Result<Lock> {
        self.found.fit_to_bundle(variant, &self.old);
        let sources = self.sources(variant, base)?;
        self.attempts.sources.extend(sources.clone());
        let mut lock = Lock { sources, ..self.lock_system(variant, base)? };
        lock.pypi.extend(self.packages(Ecosystem::Pypi, variant, base, &lock, sdists)?);
        self.attempts.pypi.extend(lock.pypi.clone());
        Ok(lock)
    }

    fn base(&self, variant: &Variant) -> Result<Option<BaseImage>> {
        let Some(written) = &variant.base_image else { return Ok(None) };
        let kept = self.old.images.iter().filter(|_| !self.policy.updates(BASE));
        let pin = match self.new.images.iter().chain(kept).find(|it| it.reference == written.value)
        {
            Some(image) if self.found.bundle.is_some() => Pin::Stored(image.digest),
            Some(image) => Pin::Locked(image.digest),
            None => self.allow_change(false, "the base image changed").map(|()| Pin::None)?,
        };
        BaseImage::open(&self.context.fetcher, written, variant.target.as_ref(), pin).map(Some)
    }

    fn allow_change(&self, is_unchanged: bool, reason: &str) -> Result<()> {
        ensure!(is_unchanged || self.policy != Policy::Frozen, stale(reason));
        Ok(())
    }
}
