//! The lock: every input of a spec, by hash.
//!
//! It names repositories and never the hosts of Debian, conda-forge or PyPI, so one lock serves every
//! mirror. It keeps each request beside its resolution, so a stale lock is detected offline.

mod changes;
mod entries;
mod read_write;
mod request;

use std::collections::BTreeSet;

use serde::Deserialize;

pub use changes::{Change, Versions};
pub use entries::{LockedImage, LockedSource, Package, Resolution, SourceOrigin};
pub use request::{RepoRequest, Request};

use crate::recipe::spec::{Ecosystem, Expansion};

/// The conda channel that is always searched.
pub const CONDA_FORGE: &str = "conda-forge";
/// The name of the default index of wheels.
pub const PYPI: &str = "pypi";
/// The repository of a wheel that is required by its URL. That URL is then its path.
pub const BY_URL: &str = "url";
/// The repository of a Python package whose wheel a step builds. It has no file.
pub const BUILT: &str = "built";
/// The repository of a Debian package that a layer supplies. It has no file.
pub const SUPPLIED: &str = "supplied";

/// A spec's lock is the union of its variants' locks. A variant has at most one resolution for each
/// ecosystem, and at most one image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Lock {
    pub images: BTreeSet<LockedImage>,
    pub sources: BTreeSet<LockedSource>,
    pub deb: BTreeSet<Resolution>,
    pub conda: BTreeSet<Resolution>,
    pub pypi: BTreeSet<Resolution>,
    pub expansions: BTreeSet<Expansion>,
}

impl Lock {
    pub fn resolutions(&self, ecosystem: Ecosystem) -> &BTreeSet<Resolution> {
        match ecosystem {
            Ecosystem::Deb => &self.deb,
            Ecosystem::Conda => &self.conda,
            Ecosystem::Pypi => &self.pypi,
        }
    }

    pub fn packages(&self, ecosystem: Ecosystem) -> impl Iterator<Item = &Package> {
        self.resolutions(ecosystem).iter().flat_map(Resolution::packages)
    }

    /// Adds the entries of `other` for the requests that this lock has not resolved.
    pub fn with_fallback(mut self, mut other: Self) -> Self {
        other.images.retain(|new| self.images.iter().all(|own| own.reference != new.reference));
        other.sources.retain(|new| {
            new.origin.remote().is_none()
                || self.sources.iter().all(|own| own.origin.remote() != new.origin.remote())
        });
        for (own, others) in [
            (&mut self.deb, &mut other.deb),
            (&mut self.conda, &mut other.conda),
            (&mut self.pypi, &mut other.pypi),
        ] {
            others.retain(|new| own.iter().all(|locked| locked.request != new.request));
        }
        other.expansions.retain(|new| self.expansions.iter().all(|own| own.request != new.request));
        Self::union([&self, &other])
    }

    pub fn union<'a>(locks: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut union = Self::default();
        for lock in locks.into_iter().cloned() {
            union.images.extend(lock.images);
            union.sources.extend(lock.sources);
            union.deb.extend(lock.deb);
            union.conda.extend(lock.conda);
            union.pypi.extend(lock.pypi);
            union.expansions.extend(lock.expansions);
        }
        union
    }
}
