//! The repositories that a variant's layers declare together.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;

use super::Locker;
use super::solver_errors::asks;
use crate::format::blob::Stack;
use crate::net::fetch::debian_codename;
use crate::packages::conda::channel_in;
use crate::packages::deb::AptRepo;
use crate::recipe::lock::{CONDA_FORGE, RepoRequest};
use crate::recipe::spec::{Ecosystem, Key, Layer, Repo, Variant, Written};
use crate::system::project;

const DEBIAN_KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";

/// A layer's declaration replaces that of a layer which it sees.
fn declared<T: PartialEq>(
    variant: &Variant,
    of: impl Fn(&Layer) -> &BTreeMap<String, Written<T>>,
) -> Result<BTreeMap<&String, &Written<T>>> {
    let mut repos = BTreeMap::new();
    for layer in &variant.layers {
        for (name, repo) in of(layer) {
            if let Some((earlier, declarer)) = repos.insert(name, (repo, &layer.name))
                && earlier != repo
                && !layer.sees.contains(declarer)
            {
                let problem = format!(
                    "`{declarer}` and `{}` mean different repositories by `{name}`",
                    layer.name
                );
                bail!(repo.error(problem).hint("rename one of them"));
            }
        }
    }
    Ok(repos.into_iter().map(|(name, (repo, _))| (name, repo)).collect())
}

/// The repositories as a lock records them.
pub fn requested(variant: &Variant, ecosystem: Ecosystem) -> Result<BTreeMap<String, RepoRequest>> {
    let mut requested = BTreeMap::new();
    if ecosystem == Ecosystem::Deb {
        for (name, repo) in declared(variant, |layer| &layer.repos)? {
            let Repo { address, suites, components, priority, packages, .. } = repo.value.clone();
            let address = address.map(String::from);
            requested.insert(
                name.clone(),
                RepoRequest {
                    address,
                    suites,
                    components,
                    priority,
                    packages,
                    ..RepoRequest::default()
                },
            );
        }
    } else if ecosystem == Ecosystem::Conda {
        return channels(variant);
    } else {
        for (name, index) in declared(variant, |layer| &layer.indexes)? {
            let packages = index.value.packages.clone();
            let is_tied = |project: &&String| {
                requested.values().any(|it: &RepoRequest| it.packages.contains(project))
            };
            if let Some(project) = packages.iter().find(is_tied) {
                bail!(
                    index
                        .error(format!("two indexes list `{project}`"))
                        .hint("keep it in one `packages`")
                );
            }
            let address = Some(index.value.address.to_string());
            let flat = index.value.is_flat;
            requested.insert(
                name.clone(),
                RepoRequest {
                    address,
                    flat,
                    first: index.value.is_first,
                    packages,
                    ..RepoRequest::default()
                },
            );
        }
    }
    Ok(requested)
}

/// The channels, each with its place in the order. There are none if conda-forge alone is asked.
fn channels(variant: &Variant) -> Result<BTreeMap<String, RepoRequest>> {
    let listed = variant.layers.iter().rev().flat_map(|layer| layer.channels.iter().cloned());
    let in_asks = asks(variant, Ecosystem::Conda)
        .filter_map(|(_, ask)| Some(ask.with(channel_in(ask)?.to_owned())));
    let mut channels = BTreeMap::new();
    for (place, written) in (0..).zip(listed.chain(in_asks)) {
        let mut name = written.trim().trim_end_matches('/').to_owned();
        let address =
            name.contains("://").then(|| crate::recipe::spec::url(&written)).transpose()?;
        if let Some(address) = &address {
            let words =
                address[url::Position::BeforeHost..].split(|c: char| !c.is_ascii_alphanumeric());
            name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        }
        let is_plain = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if !name.split('/').all(is_plain) {
            bail!(
                written
                    .error(format!("`{written}` is not a channel"))
                    .hint("write its name, or an address that starts with `https://` or `file://`")
            );
        }
        let channel = RepoRequest {
            address: address.map(String::from),
            priority: Some(place),
            ..RepoRequest::default()
        };
        channels.entry(name).or_insert(channel);
    }
    if channels.keys().all(|name| name == CONDA_FORGE) {
        channels.clear();
    }
    Ok(channels)
}

impl Locker<'_> {
    /// The declared repositories. A Debian base image brings Debian's own, signed by its keys.
    pub(super) fn apt_repos(
        &self,
        variant: &Variant,
        base: Option<&Stack>,
    ) -> Result<Vec<AptRepo>> {
        let mut repos = Vec::new();
        for (name, repo) in declared(variant, |layer| &layer.repos)? {
            let Repo { address, suites, components, key, accept_expired, priority, packages } =
                repo.value.clone();
            let (key, fingerprint) = match key {
                Key::File(location) => (
                    project::read(&location)?
                        .with_context(|| repo.error(format!("there is no key at `{location}`")))?,
                    None,
                ),
                Key::Url { url, fingerprint } => {
                    let (digest, _) = self
                        .context
                        .fetcher
                        .fetch_unlocked(&url)
                        .with_context(|| repo.error("cannot fetch the key"))?;
                    (fs_err::read(self.context.store.blob_path(digest))?, Some(fingerprint))
                }
            };
            let plain = self.apt_repo(name, address.as_ref(), suites, key)?;
            let accept_expired = accept_expired || plain.accept_expired;
            repos.push(AptRepo {
                components,
                fingerprint,
                accept_expired,
                priority,
                packages,
                ..plain
            });
        }
        if let Some(base) = base.filter(|_| repos.iter().all(|repo| repo.name != "debian"))
            && let Some((release, key)) =
                base.read("etc/os-release")?.zip(base.read(DEBIAN_KEYRING)?)
            && let Some(suite) = debian_codename(&release.to_str_lossy())
        {
            repos.push(self.apt_repo(
                "debian",
                None,
                vec![suite.into(), format!("{suite}-updates")],
                key.clone(),
            )?);
            repos.push(self.apt_repo(
                "debian-security",
                None,
                vec![format!("{suite}-security")],
                key,
            )?);
        }
        Ok(repos)
    }

    fn apt_repo(
        &self,
        name: &str,
        address: Option<&url::Url>,
        suites: Vec<String>,
        key: Vec<u8>,
    ) -> Result<AptRepo> {
        let address = self.context.fetcher.mirrors.repo(name, address)?;
        self.context.fetcher.permit(&address).context("cannot choose Debian packages")?;
        Ok(AptRepo {
            name: name.into(),
            address,
            suites,
            components: vec!["main".into()],
            key,
            fingerprint: None,
            accept_expired: self.context.config.accept_expired,
            priority: None,
            packages: Vec::new(),
        })
    }
}
