//! The hosts that a variant needs: to be locked, and for the files that its lock names.

use anyhow::Result;
use url::Url;

use super::LockedVariant;
use crate::base::digest::Digest;
use crate::net::fetch::{Fetcher, Needs};
use crate::packages::pypi::uv;
use crate::recipe::lock::{BUILT, BY_URL, CONDA_FORGE, PYPI};
use crate::recipe::spec::{Ecosystem, Key, Layer, SourceAddress, Variant};

struct Collector<'a> {
    fetcher: &'a Fetcher<'a>,
    needs: &'a mut Needs,
}

impl Collector<'_> {
    fn repo(&mut self, name: &str, address: Option<&Url>, date: Option<jiff::Timestamp>) {
        let known = self.fetcher.mirrors.addresses(name, address, "", date).ok();
        // uv's own index is not known until there has been a uv to ask.
        let of_uv =
            || uv::known_default_index(self.fetcher).filter(|_| name == PYPI).map(|it| vec![it]);
        self.needs.extend(known.or_else(of_uv).map(|addresses| (name.into(), addresses)));
    }

    fn address(&mut self, name: &str, address: &str) {
        let redirected = Url::parse(address).map(|url| self.fetcher.mirrors.redirect(&url));
        self.needs.extend(redirected.map(|url| (name.into(), vec![url])));
    }

    fn source(&mut self, name: &str, source: &SourceAddress) {
        match source {
            SourceAddress::Url { url, .. } => self.address(name, url.as_str()),
            SourceAddress::Git { repository, .. } => self.address(name, repository),
            _ => {}
        }
    }
}

/// Adds all that locking `variant` from nothing would ask.
pub fn to_lock(fetcher: &Fetcher<'_>, variant: &Variant, needs: &mut Needs) -> Result<()> {
    let mut collector = Collector { fetcher, needs };
    let is_used = |ecosystem| super::solver_errors::asks(variant, ecosystem).next().is_some();
    let now = jiff::Timestamp::try_from(crate::system::host::now())?;
    if is_used(Ecosystem::Conda) || is_used(Ecosystem::Pypi) {
        collector.repo(CONDA_FORGE, None, None);
    }
    for layer in &variant.layers {
        for (name, repo) in layer.repos.iter().filter(|_| is_used(Ecosystem::Deb)) {
            collector.repo(name, repo.value.address.as_ref(), Some(now));
            if let Key::Url { url, .. } = &repo.value.key {
                collector.address(&format!("{name}'s key"), url.as_str());
            }
        }
        for (name, index) in layer.indexes.iter().filter(|_| is_used(Ecosystem::Pypi)) {
            collector.repo(name, Some(&index.value.address), None);
        }
    }
    if is_used(Ecosystem::Pypi) {
        collector.repo(PYPI, None, None);
    }
    for (name, source) in variant.layers.iter().flat_map(Layer::sources) {
        // One whose hash is stated may be in the store.
        if !matches!(source.value, SourceAddress::Url { sha256: Some(it), .. } if fetcher.store.blob_path(it).exists())
        {
            collector.source(name, &source.value);
        }
    }
    Ok(())
}

impl LockedVariant {
    /// Adds the places of those of its files that `is_missing`.
    pub fn needs(
        &self,
        fetcher: &Fetcher<'_>,
        is_missing: impl Fn(Digest) -> bool,
        needs: &mut Needs,
    ) {
        let mut collector = Collector { fetcher, needs };
        let layers = &self.variant.layers;
        let address = |repo: &str| {
            let of_layer = |layer: &'_ Layer| {
                let index = layer.indexes.get(repo).map(|it| it.value.address.clone());
                index.or_else(|| layer.repos.get(repo)?.value.address.clone())
            };
            layers.iter().rev().find_map(of_layer)
        };
        for resolution in Ecosystem::ALL.iter().flat_map(|it| self.lock.resolutions(*it)) {
            for package in resolution.packages().filter(|it| is_missing(it.digest)) {
                match package.repo.as_str() {
                    BUILT => {}
                    BY_URL => collector.address(&package.name, &package.path),
                    repo if collector.needs.contains_key(repo) => {}
                    repo => collector.repo(
                        repo,
                        resolution
                            .request
                            .repos
                            .get(repo)
                            .and_then(crate::recipe::lock::RepoRequest::url)
                            .as_ref(),
                        resolution.dates.get(repo).copied(),
                    ),
                }
            }
        }
        if uv::installer().any(|package| is_missing(package.digest)) {
            collector.repo(CONDA_FORGE, None, None);
        }
        for locked in self.lock.sources.iter().filter(|it| is_missing(it.digest)) {
            let layer = layers.iter().find(|layer| layer.name == locked.layer);
            let source = layer.and_then(|it| it.sources().find(|(name, _)| **name == locked.name));
            match (&locked.origin.repo, source) {
                (Some(repo), _) => collector.repo(repo, address(repo).as_ref(), locked.origin.date),
                (None, Some((name, source))) => collector.source(name, &source.value),
                (None, None) => {}
            }
        }
    }
}
