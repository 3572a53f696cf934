//! Locking: from a spec to variants whose every input is known by hash, and to the lock's file.

mod closures;
mod packages;
mod sources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::atomic;
use crate::diagnostic::Diagnostic;
use crate::engine::Engine;
use crate::event::Event;
use crate::lock::{Ecosystem, Lock, LockedImage};
use crate::project::{FoundSpec, read_lock};
use crate::source::image::BaseImage;
use crate::spec::{Location, Variant};
use crate::target::Target;

/// Which variants of a spec are wanted.
#[derive(Default)]
pub struct Selection {
    /// Empty for all that the spec lists.
    pub targets: Vec<Target>,
    pub overrides: BTreeMap<String, String>,
}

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
}

impl LockedVariant {
    /// `NAME-TARGET`, as its files are called.
    pub fn file_stem(&self, name: &str) -> String {
        file_stem(name, &self.variant)
    }
}

fn file_stem(name: &str, variant: &Variant) -> String {
    variant.target.as_ref().map_or(name.into(), |target| format!("{name}-{}", target.slug()))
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
}

impl Resolved {
    pub fn save(&self, engine: &Engine<'_>) -> Result<()> {
        for file in self.files.iter().filter(|file| file.changed) {
            atomic::write(&file.path, file.lock.to_string().as_bytes())?;
            engine.observer.notify(Event::Note(&format!("Wrote {}", file.path.display())));
        }
        Ok(())
    }
}

/// Locks the selected variants, and writes nothing.
///
/// Overrides and unlisted targets start from the spec's lock and never change it: each such variant
/// has a lock of its own in `out`, under `name`.
pub fn resolve(
    engine: &Engine<'_>,
    found: &FoundSpec,
    selection: &Selection,
    policy: Policy<'_>,
    (out, name): (&Path, &str),
) -> Result<Resolved> {
    let Selection { targets, overrides } = selection;
    let is_selected = |variant: &Variant| {
        targets.is_empty() || variant.target.as_ref().is_some_and(|it| targets.contains(it))
    };
    let mut variants = found.spec.variants(targets, overrides, &found.project)?;
    let found_lock = found.lock()?;
    let old = found_lock.clone().unwrap_or_default();
    match policy {
        Policy::Update(names) => check_names(names, &old)?,
        Policy::Frozen if found_lock.is_none() => bail!(stale("the spec has none")),
        _ => {}
    }
    let mut locker = Locker { engine, policy, old, new: Lock::default() };

    let is_as_listed =
        overrides.is_empty() && targets.iter().all(|it| found.spec.targets.contains(it));
    let mut files = Vec::new();
    let mut locked = Vec::new();
    if is_as_listed {
        locked = variants.into_iter().map(|variant| locker.lock(variant)).collect::<Result<_>>()?;
        let changed = found_lock.as_ref() != Some(&locker.new);
        files.push(LockFile { path: found.lock_path.clone(), lock: locker.new, changed });
        locked.retain(|it| is_selected(&it.variant));
    } else {
        variants.retain(is_selected);
        for variant in variants {
            let path = out.join(format!("{}.lock", file_stem(name, &variant)));
            let own = read_lock(Location::Disk(path.clone()))?;
            locker.old = Lock::union(found_lock.iter().chain(&own));
            let variant = locker.lock(variant)?;
            files.push(LockFile {
                path,
                lock: variant.lock.clone(),
                changed: own.as_ref() != Some(&variant.lock),
            });
            locked.push(variant);
        }
    }
    if policy == Policy::Frozen && is_as_listed && files[0].changed {
        bail!(stale("it holds what the spec no longer asks for"));
    }
    Ok(Resolved { variants: locked, files })
}

fn check_names(names: &[String], lock: &Lock) -> Result<()> {
    let packages = Ecosystem::ALL.into_iter().flat_map(|ecosystem| lock.packages(ecosystem));
    let known: std::collections::BTreeSet<_> =
        packages.map(|it| &it.name).chain(lock.sources.iter().map(|it| &it.name)).collect();
    match names.iter().find(|name| !known.contains(name)) {
        Some(name) => bail!(Diagnostic::unknown("locked package or source", name, known)),
        None => Ok(()),
    }
}

fn stale(reason: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("the lock is out of date, and `--locked` is set: {reason}"))
        .hint("run `imgbuild lock` on the spec, or leave `--locked` out")
}

struct Locker<'a> {
    engine: &'a Engine<'a>,
    policy: Policy<'a>,
    old: Lock,
    /// What this run has locked so far. Variants with equal requests share it.
    new: Lock,
}

impl Locker<'_> {
    fn lock(&mut self, variant: Variant) -> Result<LockedVariant> {
        let mut lock = Lock::default();
        let mut base = None;
        if let Some(reference) = &variant.base_image {
            let image = base.insert(BaseImage::open(reference, variant.target.as_ref())?);
            let image =
                LockedImage { reference: reference.value.clone(), digest: image.image.digest() };
            self.allow_change(self.old.images.contains(&image), "the base image changed")?;
            lock.images.insert(image);
        }
        lock.sources = self.sources(&variant)?;
        lock.deb.extend(self.deb(&variant, base.as_ref())?);
        lock.conda.extend(self.conda(&variant, base.as_ref(), &lock)?);
        self.new = Lock::union([&self.new, &lock]);
        Ok(LockedVariant { variant, lock, base })
    }

    fn allow_change(&self, is_unchanged: bool, reason: &str) -> Result<()> {
        ensure!(is_unchanged || self.policy != Policy::Frozen, stale(reason));
        Ok(())
    }
}
