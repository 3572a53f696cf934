//! The files that a variant's lock names, and where each is fetched from.

use super::LockedVariant;
use crate::fetch::{Download, Origin};
use crate::lock::{Ecosystem, LockedSource, Package, Resolution};

impl LockedVariant {
    pub fn downloads(&self) -> Vec<Download> {
        let resolutions =
            Ecosystem::ALL.into_iter().flat_map(|ecosystem| self.lock.resolutions(ecosystem));
        let packages = resolutions
            .flat_map(|resolution| resolution.packages().map(move |it| package(resolution, it)));
        packages.chain(self.lock.sources.iter().filter_map(source)).collect()
    }
}

fn package(resolution: &Resolution, package: &Package) -> Download {
    let repo = resolution.request.repos.get(&package.repo);
    let origin = Origin::Repo {
        name: package.repo.clone(),
        address: repo.and_then(|repo| repo.address.as_ref()?.parse().ok()),
        path: package.path.clone(),
        date: resolution.dates.get(&package.repo).copied(),
    };
    Download {
        name: package.file_name().into(),
        digest: package.digest,
        size: package.size,
        origin,
    }
}

fn source(source: &LockedSource) -> Option<Download> {
    let origin = Origin::Url(source.url.as_ref()?.parse().ok()?);
    Some(Download { name: source.name.clone(), digest: source.digest, size: source.size, origin })
}
