//! The lock: every input of a spec, by hash.
//!
//! It names repositories and never the hosts of Debian, conda-forge or PyPI, so one lock serves every
//! mirror. It keeps each request beside its resolution, so a stale lock is detected offline.

mod changes;
mod file_format;
mod request;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use changes::{Change, Versions};
pub use request::{RepoRequest, Request};

use crate::base::digest::Digest;
use crate::recipe::spec::{Ecosystem, Expansion, SourceAddress};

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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LockedImage {
    pub reference: String,
    pub digest: Digest,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LockedSource {
    pub layer: String,
    pub name: String,
    #[serde(flatten)]
    pub origin: SourceOrigin,
    pub size: u64,
    pub digest: Digest,
}

/// Where a source comes from: a `path`, a `url`, or a request together with what it resolved to.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceOrigin {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The request for a source that has to be looked up, such as a git revision.
    #[serde(rename = "ask", skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// The tag that a git source's history goes back to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// The commit of each submodule, by its path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub submodules: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repo: Option<String>,
    /// The file's path in the repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// When a Debian repository's index was made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub date: Option<jiff::Timestamp>,
}

impl SourceOrigin {
    /// The repository's address, if this is a git source.
    pub fn git_repository(&self) -> Option<&str> {
        SourceAddress::git_repository_in(self.request.as_ref()?)
    }

    /// The URL or the request that a recipe gives for a source that is downloaded.
    pub fn remote(&self) -> Option<&String> {
        self.url.as_ref().or(self.request.as_ref())
    }
}

/// The packages of one ecosystem that a variant's request resolved to.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub struct Resolution {
    pub request: Request,
    /// When each Debian repository's index was made.
    pub dates: BTreeMap<String, jiff::Timestamp>,
    /// The packages that each layer installs, without those that the layers it needs have
    /// installed.
    pub installs: BTreeMap<String, Vec<Package>>,
    /// The packages that each layer's script gets in addition to those of the layers that it sees.
    pub build_installs: BTreeMap<String, Vec<Package>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub repo: String,
    /// Where the file lies in the repository.
    pub path: String,
    pub size: u64,
    pub digest: Digest,
}

impl Package {
    pub fn built(name: &str, version: &str) -> Self {
        let path = format!("{name}/{name}-{version}");
        Self {
            name: name.into(),
            version: version.into(),
            repo: BUILT.into(),
            size: 0,
            digest: Digest::from_content(&path),
            path,
        }
    }

    /// The requirement that only this Python package meets.
    pub fn pinned_requirement(&self) -> String {
        match self.repo.as_str() {
            BY_URL => format!("{} @ {}", self.name, self.path),
            _ => format!("{}=={}", self.name, self.version),
        }
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl Resolution {
    pub fn packages(&self) -> impl Iterator<Item = &Package> {
        self.installs.values().chain(self.build_installs.values()).flatten()
    }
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
