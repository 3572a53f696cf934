//! Reuses the lock's solution, or else solves again and keeps the locked versions where it can.

use std::collections::BTreeSet;

use anyhow::Result;

use super::conda_virtual_packages::driver_package;
use super::{CUDA, NO_CUDA};
use crate::base::event::{Event, with_activity};
use crate::ops::resolve::Locker;
use crate::ops::resolve::solver_errors::explain;
use crate::packages::pypi::NeedsMetadata;
use crate::recipe::lock::{Lock, Package, Request, Resolution};
use crate::recipe::spec::{Ecosystem, Variant};

impl Locker<'_> {
    /// Returns the solution that this run or the old lock has for `request`, or else calls `solve`.
    pub(super) fn reuse_or_solve(
        &self,
        variant: &Variant,
        ecosystem: Ecosystem,
        request: Request,
        solve: impl FnOnce(Request, &[Package]) -> Result<Resolution>,
    ) -> Result<Resolution> {
        // A solution in which CUDA plays no part serves every target.
        let mut without_driver = request.clone();
        without_driver.present.remove(&driver_package(variant));
        let solution_in = |lock: &Lock| {
            let find = |request: &Request| {
                lock.resolutions(ecosystem).iter().find(|resolution| resolution.request == *request)
            };
            find(&request).or_else(|| find(&without_driver)).cloned()
        };
        if let Some(solved) = solution_in(&self.solved) {
            return Ok(solved);
        }
        let old = match solution_in(&self.old) {
            Some(old) if !old.packages().any(|package| self.policy.updates(&package.name)) => {
                return Ok(old);
            }
            old => old,
        };
        self.ensure_lock_may_change(&format!(
            "the {} packages that are asked for changed",
            ecosystem.name()
        ))?;

        let preferred = self.preferred_packages(ecosystem, &request);
        let label = format!("resolve {} packages", ecosystem.name());
        // A solver that stops to have an sdist read has not failed, so the activity must not see
        // that error.
        let attempt = || match solve(request, &preferred) {
            Err(error) if error.is::<NeedsMetadata>() => Ok(Err(error)),
            solved => solved.map(Ok),
        };
        let new = with_activity(self.context.observer, &label, attempt)
            .map_err(|error| explain(error, variant, ecosystem))??;
        if ecosystem == Ecosystem::Deb {
            self.report_moved_versions(&new);
        }
        // A newer index with the same packages is no change, to the lock or to the image.
        Ok(match old {
            Some(old)
                if old.installs == new.installs && old.build_installs == new.build_installs =>
            {
                old
            }
            _ => new,
        })
    }

    /// Debian's packages can move although the user changed none of them, since a mirror drops old files.
    fn report_moved_versions(&self, new: &Resolution) {
        let mut moves = BTreeSet::new();
        for Package { name, version, .. } in new.packages() {
            let locked: Vec<_> =
                self.old.packages(Ecosystem::Deb).filter(|old| old.name == *name).collect();
            if let Some(old) = locked.first()
                && locked.iter().all(|old| old.version != *version)
                && !self.policy.updates(name)
            {
                moves.insert(format!("{name} {} is now {version}", old.version));
            }
        }
        if !moves.is_empty() {
            let moves: Vec<_> = moves.into_iter().collect();
            let note = format!("apt could not keep every locked version: {}", moves.join(", "));
            self.context.observer.notify(Event::Note(&note));
        }
    }

    /// Returns the packages of earlier solutions that a solver should keep, most important first.
    /// An image's packages come before those of its builds.
    fn preferred_packages(&self, ecosystem: Ecosystem, request: &Request) -> Vec<Package> {
        let is_for_another_driver = |resolution: &Resolution| {
            resolution.request.present.iter().any(|name| {
                (name.starts_with(CUDA) || name.starts_with(NO_CUDA))
                    && !request.present.contains(name)
            })
        };
        let mut preferred = Vec::new();
        for for_builds in [false, true] {
            for (lock, may_update) in
                [(&self.previous, false), (&self.new, false), (&self.old, true)]
            {
                let packages = lock
                    .resolutions(ecosystem)
                    .iter()
                    .filter(|resolution| !is_for_another_driver(resolution))
                    .map(
                        |solution| {
                            if for_builds { &solution.build_installs } else { &solution.installs }
                        },
                    )
                    .flat_map(|installs| installs.values().flatten())
                    .filter(|package| !may_update || !self.policy.updates(&package.name));
                preferred.extend(packages.cloned());
            }
        }
        preferred
    }
}
