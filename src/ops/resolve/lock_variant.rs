//! Locks one variant: its base image, its packages and its sources.

use anyhow::Result;

use super::lock_policy::BASE;
use super::{LockedVariant, Locker, provenance};
use crate::base::event::Event;
use crate::image::base_image::{BaseImage, Pin};
use crate::packages::pypi::metadata::Metadata;
use crate::recipe::lock::{Lock, LockedImage};
use crate::recipe::spec::{Ecosystem, Variant};

impl Locker<'_> {
    pub(super) fn lock(&mut self, written: Variant) -> Result<LockedVariant> {
        self.previous = Lock::default();
        let base = self.open_base_image(&written)?;
        let (variant, lock) = self.expand(written, base.as_ref())?;
        if self.selection.includes(&variant) {
            for warning in &variant.warnings {
                self.context.observer.notify(Event::Warning(warning));
            }
        }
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
    pub(super) fn lock_system(
        &mut self,
        variant: &Variant,
        base: Option<&BaseImage>,
    ) -> Result<Lock> {
        let mut lock = Lock::default();
        if let (Some(written), Some(base)) = (&variant.base_image, base) {
            lock.images.insert(LockedImage { reference: written.value.clone(), digest: base.root });
        }
        if !lock.images.is_subset(&self.old.images) {
            self.ensure_lock_may_change("the base image changed")?;
        }
        lock.deb.extend(self.lock_packages(Ecosystem::Deb, variant, base, &lock, &[])?);
        self.solved.deb.extend(lock.deb.clone());
        lock.conda.extend(self.lock_packages(Ecosystem::Conda, variant, base, &lock, &[])?);
        self.solved.conda.extend(lock.conda.clone());
        Ok(lock)
    }

    /// Locks the layers that `variant` has, and adds none. `sdists` are those whose metadata is
    /// known.
    pub(super) fn lock_layers(
        &mut self,
        variant: &mut Variant,
        base: Option<&BaseImage>,
        sdists: &[Metadata],
    ) -> Result<Lock> {
        self.found.use_carried_sources(variant, &self.old);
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
                self.ensure_lock_may_change("the base image changed")?;
                Pin::None
            }
        };
        BaseImage::open(&self.context.fetcher, written, variant.target.as_ref(), pin).map(Some)
    }
}
