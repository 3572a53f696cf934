//! The files that a variant's lock names, and where each is fetched from.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{LockedVariant, repos};
use crate::net::fetch::{Download, Origin};
use crate::packages::pypi::index::Index;
use crate::packages::pypi::uv;
use crate::recipe::lock::{BUILT, BY_URL, LockedSource, Package, RepoRequest};
use crate::recipe::spec::{Ecosystem, Source, SourceAddress, Variant};
use crate::sources::git;

type Repos = BTreeMap<String, RepoRequest>;

impl LockedVariant {
    pub fn downloads(&self) -> Result<Vec<Download>> {
        let mut downloads = Vec::new();
        for resolution in self.lock.deb.iter().chain(&self.lock.conda) {
            let repos = &resolution.request.repos;
            let dates = &resolution.dates;
            let packages = resolution.packages();
            downloads.extend(
                packages
                    .map(|it| Download::of(it, repos.get(&it.repo), dates.get(&it.repo).copied())),
            );
        }
        for resolution in &self.lock.pypi {
            downloads.extend(uv::installer().map(|package| Download::of(package, None, None)));
            for Package { repo, path, digest, size, .. } in
                resolution.packages().filter(|package| package.repo != BUILT)
            {
                let origin = match repo.as_str() {
                    BY_URL => Origin::Url(path.parse()?),
                    _ => in_index(repo, &resolution.request.repos, path),
                };
                downloads.push(Download {
                    name: crate::packages::pypi::index::file_name(path),
                    digest: *digest,
                    size: *size,
                    origin,
                });
            }
        }
        for layer in &self.variant.layers {
            for (name, source) in layer.sources() {
                let mut locked = self.lock.sources.iter();
                let locked = locked
                    .find(|it| it.layer == layer.name && it.name == *name)
                    .expect("every source is locked");
                downloads.extend(of_source(&self.variant, source, locked)?);
            }
        }
        Ok(downloads)
    }
}

/// `None` for a source that is on this machine.
pub fn of_source(
    variant: &Variant,
    source: &Source,
    locked: &LockedSource,
) -> Result<Option<Download>> {
    let LockedSource { name, origin, size, digest, .. } = locked;
    let [repo, file, commit] =
        [&origin.repo, &origin.file, &origin.commit].map(|it| it.clone().unwrap_or_default());
    let origin = match &source.value {
        SourceAddress::Path { .. } => return Ok(None),
        SourceAddress::Url { url, .. } => Origin::Url(url.clone()),
        SourceAddress::Git { repository, has_submodules, has_history, .. } => {
            let history = if *has_history {
                git::History::Locked(origin.tag.clone())
            } else {
                git::History::None
            };
            let address = git::address(repository, &source.with(String::new()))?;
            let has_submodules = *has_submodules;
            Origin::Made(Box::new(move |fetcher, out| {
                git::export(fetcher, &address, &commit, (has_submodules, &history), out).map(drop)
            }))
        }
        SourceAddress::Sdist { .. } => {
            in_index(&repo, &repos::requested(variant, Ecosystem::Pypi)?, &file)
        }
        SourceAddress::Debian(_) => {
            let declared = repos::requested(variant, Ecosystem::Deb)?;
            let address = declared.get(&repo).and_then(crate::recipe::lock::RepoRequest::url);
            Origin::Repo { name: repo, address, path: file, date: origin.date }
        }
    };
    Ok(Some(Download { name: name.clone(), digest: *digest, size: *size, origin }))
}

fn in_index(name: &str, declared: &Repos, path: &str) -> Origin {
    let index = Index::new(name, declared.get(name));
    let path = path.to_owned();
    Origin::Found(Box::new(move |fetcher| index.address_of(fetcher, &path)))
}
