//! Locks a spec: finds the hash of every input of each variant, and makes the lock files.

mod downloads;
mod expand;
mod layer_closures;
mod packages;
pub mod provenance;
mod python;
mod repos;
mod required_hosts;
mod solver_errors;
mod sources;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

pub use expand::MetadataProbe;

use crate::base::diagnostic::Diagnostic;
use crate::base::event::Event;
use crate::image::base_image::{BaseImage, Pin};
use crate::image::outputs::file_stem;
use crate::net::fetch::RequiredUrls;
use crate::ops::Context;
use crate::packages::pypi::metadata::Metadata;
use crate::recipe::lock::{Change, Lock, LockedImage};
use crate::recipe::spec::{Ecosystem, Location, Selection, Text, Variant};
use crate::sources::file_set::FileSet;
use crate::system::atomic_file;
use crate::system::project::{FoundSpec, read_lock};

/// The name by which `--update` refers to the base image.
const BASE: &str = "base";

/// What may change in the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LockPolicy<'a> {
    /// Nothing may change, and a stale lock is an error.
    Frozen,
    /// Only what the spec's changes require may change.
    AsNeeded,
    /// The named packages and sources are updated too. If none is named, all are.
    Update(&'a [String]),
}

impl LockPolicy<'_> {
    fn updates(self, name: &str) -> bool {
        let Self::Update(names) = self else { return false };
        names.is_empty() || names.iter().any(|listed| listed == name)
    }
}

/// A variant whose every input is known by its hash.
pub struct LockedVariant {
    pub variant: Variant,
    pub lock: Lock,
    pub base: Option<BaseImage>,
    /// The files that the variant's image carries in [`provenance::FOLDER`].
    pub provenance: FileSet,
}

pub struct Resolved {
    /// The selected variants.
    pub variants: Vec<LockedVariant>,
    /// The lock files that cover those variants.
    pub files: Vec<LockFile>,
}

pub struct LockFile {
    pub path: PathBuf,
    pub lock: Lock,
    /// Whether `lock` differs from the lock that was found on disk.
    pub changed: bool,
    /// The differences from the earlier lock. There are none if no lock was found.
    pub changes: Vec<Change>,
}

impl Resolved {
    /// Writes the lock files that changed.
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
/// `--set`, `--without` and unlisted targets start from the spec's lock and never change it: each
/// such variant has a lock of its own in `out`, under `name`.
pub fn resolve(
    context: &Context<'_>,
    found: &FoundSpec,
    selection: &Selection,
    policy: LockPolicy<'_>,
    (out, name): (&Path, &str),
    probe: &MetadataProbe<'_>,
) -> Result<Resolved> {
    let Selection { targets, variables, without } = selection;
    let is_selected = |variant: &Variant| {
        targets.is_empty() || variant.target.as_ref().is_some_and(|target| targets.contains(target))
    };
    let variants = found.spec.variants(selection, &found.project)?;
    let (selected, others): (Vec<_>, Vec<_>) = variants.into_iter().partition(is_selected);
    let found_lock = found.lock()?;
    let starting_lock = match &found_lock {
        Some(lock) => Some(lock.clone()),
        None => found.inherited_lock()?,
    };
    let old = starting_lock.clone().unwrap_or_default();
    match policy {
        LockPolicy::Update(names) => check_update_names(names, &old)?,
        LockPolicy::Frozen if starting_lock.is_none() => {
            bail!(stale_lock_error("the spec has none"))
        }
        _ => {}
    }
    let uses_spec_lock = variables.is_empty()
        && without.is_empty()
        && targets.iter().all(|target| found.spec.targets.contains(target));
    let variant_lock_path = |variant: &Variant| {
        out.join(format!("{}.variant.lock", file_stem(name, variant.target.as_ref())))
    };
    if starting_lock.is_none() {
        let mut needs = RequiredUrls::new();
        let unlocked: Vec<_> = if uses_spec_lock {
            selected.iter().chain(&others).collect()
        } else {
            selected.iter().filter(|variant| !variant_lock_path(variant).exists()).collect()
        };
        for variant in unlocked {
            required_hosts::add_for_locking(&context.fetcher, variant, &mut needs)?;
        }
        context.fetcher.check_reachable(&needs)?;
    }
    let mut locker = Locker {
        context,
        found,
        selection,
        policy,
        probe,
        old: old.clone(),
        new: Lock::default(),
        solved: Lock::default(),
        previous: Lock::default(),
    };
    let mut resolved = Resolved { variants: Vec::new(), files: Vec::new() };

    if uses_spec_lock {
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
            if changed && found_lock.is_some() {
                locker.ensure_not_frozen("it holds what the spec no longer asks for")?;
            }
            resolved.files.push(LockFile {
                path: found.lock_path.clone(),
                changes: starting_lock
                    .map(|old| locker.new.changes_since(&old))
                    .unwrap_or_default(),
                lock: locker.new,
                changed,
            });
        }
        return Ok(resolved);
    }
    for variant in selected {
        let path = variant_lock_path(&variant);
        let own_lock = read_lock(Location::Disk(path.clone()))?;
        locker.old = old.clone().with_fallback(own_lock.clone().unwrap_or_default());
        let variant = locker.lock(variant)?;
        let changed = own_lock.as_ref() != Some(&variant.lock);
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

fn check_update_names(names: &[String], lock: &Lock) -> Result<()> {
    let packages = Ecosystem::ALL.into_iter().flat_map(|ecosystem| lock.packages(ecosystem));
    let known: BTreeSet<_> = packages
        .map(|package| &package.name)
        .chain(lock.sources.iter().map(|source| &source.name))
        .collect();
    match names.iter().find(|name| !known.contains(name) && *name != BASE) {
        Some(name) => bail!(Diagnostic::unknown("locked package or source", name, known)),
        None => Ok(()),
    }
}

fn stale_lock_error(reason: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("the lock is out of date, and `--locked` is set: {reason}"))
        .hint("run `imgbuild lock` on the spec, or leave `--locked` out")
}

/// Returns every requirement of the variant in `ecosystem`, with the name of the layer that has it.
fn requirements(variant: &Variant, ecosystem: Ecosystem) -> impl Iterator<Item = (&str, &Text)> {
    variant.layers.iter().flat_map(move |layer| {
        let requirements = layer.requirements(ecosystem);
        let all = requirements.image.iter().chain(&requirements.build);
        all.map(|requirement| (layer.name.as_str(), requirement))
    })
}

/// Locks the variants of one spec, one after another.
struct Locker<'a> {
    context: &'a Context<'a>,
    found: &'a FoundSpec,
    selection: &'a Selection,
    policy: LockPolicy<'a>,
    probe: &'a MetadataProbe<'a>,
    /// The lock from which this run starts.
    old: Lock,
    /// What this run has locked so far. Variants with equal requests share it.
    new: Lock,
    /// Every intermediate result of this run, so that no request is solved twice.
    solved: Lock,
    /// The current variant's latest solution, whose versions the next one prefers.
    previous: Lock,
}

impl Locker<'_> {
    fn lock(&mut self, written: Variant) -> Result<LockedVariant> {
        self.previous = Lock::default();
        let base = self.open_base_image(&written)?;
        let (variant, lock) = self.expand(written, base.as_ref())?;
        let is_new = !lock.pypi.is_subset(&self.old.pypi) || !lock.conda.is_subset(&self.old.conda);
        if is_new {
            let target = variant.target.as_ref().map_or("this image".into(), ToString::to_string);
            for departure in &variant.package_changes {
                self.context.observer.notify(Event::Note(&format!("For {target}: {departure}")));
            }
        }
        self.new = Lock::union([&self.new, &lock]);
        Ok(LockedVariant {
            provenance: provenance::files(self.found, &variant, &lock)?,
            variant,
            lock,
            base,
        })
    }

    /// Locks what wheels are installed on top of: the base image, and Debian and conda packages.
    fn lock_system(&mut self, variant: &Variant, base: Option<&BaseImage>) -> Result<Lock> {
        let mut lock = Lock::default();
        if let (Some(written), Some(base)) = (&variant.base_image, base) {
            lock.images.insert(LockedImage { reference: written.value.clone(), digest: base.root });
        }
        if !lock.images.is_subset(&self.old.images) {
            self.ensure_not_frozen("the base image changed")?;
        }
        lock.deb.extend(self.lock_packages(Ecosystem::Deb, variant, base, &lock, &[])?);
        self.solved.deb.extend(lock.deb.clone());
        lock.conda.extend(self.lock_packages(Ecosystem::Conda, variant, base, &lock, &[])?);
        self.solved.conda.extend(lock.conda.clone());
        Ok(lock)
    }

    /// Locks the layers that `variant` has, and adds none. `sdists` are those whose metadata is
    /// known.
    fn lock_layers(
        &mut self,
        variant: &mut Variant,
        base: Option<&BaseImage>,
        sdists: &[Metadata],
    ) -> Result<Lock> {
        self.found.adapt_to_bundle(variant, &self.old);
        let sources = self.lock_sources(variant, base)?;
        self.solved.sources.extend(sources.clone());
        let mut lock = Lock { sources, ..self.lock_system(variant, base)? };
        lock.pypi.extend(self.lock_packages(Ecosystem::Pypi, variant, base, &lock, sdists)?);
        self.solved.pypi.extend(lock.pypi.clone());
        Ok(lock)
    }

    fn open_base_image(&self, variant: &Variant) -> Result<Option<BaseImage>> {
        let Some(written) = &variant.base_image else { return Ok(None) };
        let kept = self.old.images.iter().filter(|_| !self.policy.updates(BASE));
        let locked =
            self.new.images.iter().chain(kept).find(|image| image.reference == written.value);
        let pin = match locked {
            Some(image) if self.found.bundle.is_some() => Pin::Stored(image.digest),
            Some(image) => Pin::Locked(image.digest),
            None => {
                self.ensure_not_frozen("the base image changed")?;
                Pin::None
            }
        };
        BaseImage::open(&self.context.fetcher, written, variant.target.as_ref(), pin).map(Some)
    }

    /// Fails under `--locked`. `reason` says why the lock would have to change.
    fn ensure_not_frozen(&self, reason: &str) -> Result<()> {
        ensure!(self.policy != LockPolicy::Frozen, stale_lock_error(reason));
        Ok(())
    }
}
