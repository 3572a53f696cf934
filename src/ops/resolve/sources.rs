//! Locks sources. One that is fetched is looked up once, and then stays as it is until `--update`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use url::Url;

use super::{Locker, repos};
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::base::event::activity;
use crate::image::base_image::BaseImage;
use crate::packages::deb;
use crate::packages::pypi::index::Index;
use crate::packages::pypi::metadata::normal_version;
use crate::recipe::lock::{LockedSource, PYPI, SourceOrigin};
use crate::recipe::spec::{Ecosystem, Source, SourceAddress, Variant};
use crate::sources::git;
use crate::sources::git::History;
use crate::sources::path::PathSource;

/// Where a source is, its digest, and its size.
type Found = (SourceOrigin, (Digest, u64));

impl Locker<'_> {
    pub(super) fn sources(
        &self,
        variant: &Variant,
        base: Option<&BaseImage>,
    ) -> Result<BTreeSet<LockedSource>> {
        let all = variant
            .layers
            .iter()
            .flat_map(|layer| layer.sources().map(move |source| (layer, source)));
        all.map(|(layer, (name, source))| self.source(variant, base, (&layer.name, name), source))
            .collect()
    }

    pub(super) fn source(
        &self,
        variant: &Variant,
        base: Option<&BaseImage>,
        (layer, name): (&str, &str),
        source: &Source,
    ) -> Result<LockedSource> {
        let (origin, (digest, size)) = match &source.value {
            SourceAddress::Path { path, location, selection } => {
                let read = PathSource::read(source, location, selection)?;
                (
                    SourceOrigin { path: Some(path.clone()), ..SourceOrigin::default() },
                    (read.digest(), read.files.size()),
                )
            }
            SourceAddress::Url { url, sha256 } => (
                SourceOrigin { url: Some(url.to_string()), ..SourceOrigin::default() },
                self.url(name, source, url, *sha256)?,
            ),
            _ => self.asked(name, source, variant, base)?,
        };
        let entry = LockedSource { layer: layer.into(), name: name.into(), origin, size, digest };
        self.allow_change(
            self.old.sources.contains(&entry),
            &format!("the source `{name}` changed"),
        )?;
        Ok(entry)
    }

    fn asked(
        &self,
        name: &str,
        source: &Source,
        variant: &Variant,
        base: Option<&BaseImage>,
    ) -> Result<Found> {
        let ask = Some(ask(source, variant)?);
        let kept = self.old.sources.iter().filter(|_| !self.policy.updates(name));
        if let Some(known) =
            self.attempts.sources.iter().chain(kept).find(|it| it.origin.ask == ask)
        {
            return Ok((known.origin.clone(), (known.digest, known.size)));
        }
        self.allow_change(false, &format!("the source `{name}` is not in it"))?;
        let look_up = || match &source.value {
            SourceAddress::Git { repository, rev, has_submodules, has_history } => self.commit(
                &git::address(repository, &source.with(String::new()))?,
                rev,
                (
                    *has_submodules,
                    if *has_history { &History::ToNearestTag } else { &History::None },
                ),
            ),
            SourceAddress::Sdist { name, version } => self.sdist(variant, name, version),
            SourceAddress::Debian(package) => {
                let repos = self.apt_repos(variant, self.files_of(base)?.as_ref())?;
                let (tarball, date) = deb::upstream_tarball(
                    (&self.context.fetcher, self.context.scratch()?),
                    repos,
                    package,
                )?;
                let origin = SourceOrigin {
                    repo: Some(tarball.repo),
                    file: Some(tarball.path),
                    date,
                    ..SourceOrigin::default()
                };
                Ok((origin, (tarball.digest, tarball.size)))
            }
            SourceAddress::Path { .. } | SourceAddress::Url { .. } => unreachable!("it has no ask"),
        };
        let (origin, file) = activity(self.context.observer, &format!("look up {name}"), look_up)
            .map_err(|mut error| {
            if let Some(diagnostic) = error.downcast_mut::<Diagnostic>() {
                diagnostic.place.get_or_insert(source.place().into());
            }
            error.context(format!("cannot lock the source `{name}`"))
        })?;
        // A newer index with the same file is no change.
        let same = self.old.sources.iter().find(|it| {
            it.origin.ask == ask && it.digest == file.0 && it.origin.commit == origin.commit
        });
        Ok((same.map_or(SourceOrigin { ask: ask.clone(), ..origin }, |it| it.origin.clone()), file))
    }

    fn commit(&self, address: &str, rev: &str, parts: (bool, &History)) -> Result<Found> {
        let fetcher = &self.context.fetcher;
        let mut commits = git::Commits::default();
        let file = fetcher
            .keep(|out| git::export(fetcher, address, rev, parts, out).map(|it| commits = it))?;
        Ok((
            SourceOrigin {
                commit: Some(commits.top),
                tag: commits.tag,
                submodules: commits.submodules,
                ..SourceOrigin::default()
            },
            file,
        ))
    }

    fn sdist(&self, variant: &Variant, project: &str, version: &str) -> Result<Found> {
        let fetcher = &self.context.fetcher;
        let mut index = Index::new(PYPI, None);
        let mut links = Vec::new();
        for candidate in Index::serving(&repos::requested(variant, Ecosystem::Pypi)?, project) {
            if links.is_empty() {
                links = candidate.links(fetcher, project)?;
                links.retain(|link| link.sdist_version(project).is_some());
                index = candidate;
            }
        }
        let Some(link) = links.iter().find(|link| {
            link.sdist_version(project).map(normal_version) == Some(normal_version(version))
        }) else {
            let mut versions: Vec<_> =
                links.iter().filter_map(|link| link.sdist_version(project)).collect();
            versions.sort_by_key(|it| {
                std::cmp::Reverse(Vec::from_iter(it.split('.').map(|it| it.parse::<u64>().ok())))
            });
            bail!(
                Diagnostic::bad_input(format!(
                    "`{}` has no sdist of {project} {version}",
                    index.name
                ))
                .hint(match versions.len() {
                    0 =>
                        "it has none of any version; check the name, or take the source from `git`"
                            .into(),
                    count => format!(
                        "the newest that it has are {}",
                        quoted_list(&versions[..count.min(5)])
                    ),
                })
            );
        };
        let file = fetcher.fetch_unlocked(&link.url)?;
        let stated = link.url.fragment().and_then(|it| it.strip_prefix("sha256="));
        ensure!(
            stated.is_none_or(|it| it == file.0.hex()),
            "`{}` does not match the hash that its index states",
            link.file
        );
        Ok((
            SourceOrigin {
                repo: Some(index.name),
                file: Some(format!("{project}/{}", link.file)),
                ..SourceOrigin::default()
            },
            file,
        ))
    }

    fn url(
        &self,
        name: &str,
        source: &Source,
        url: &Url,
        stated: Option<Digest>,
    ) -> Result<(Digest, u64)> {
        let may_keep = stated.is_some() || !self.policy.updates(name);
        let mut known =
            self.attempts.sources.iter().chain(self.old.sources.iter().filter(|_| may_keep));
        let fits = |it: &&LockedSource| {
            it.origin.url.as_deref() == Some(url.as_str())
                && stated.is_none_or(|stated| stated == it.digest)
        };
        if let Some(known) = known.find(fits) {
            return Ok((known.digest, known.size));
        }
        self.allow_change(false, &format!("the source `{name}` is not in it"))?;
        if let Some(digest) = stated
            && let Ok(stored) = self.context.store.blob_path(digest).metadata()
        {
            return Ok((digest, stored.len()));
        }

        let fetch = || self.context.fetcher.fetch_unlocked(url);
        let (digest, size) = activity(self.context.observer, &format!("fetch {name}"), fetch)
            .with_context(|| source.error(format!("cannot fetch the source `{name}`")))?;
        ensure!(
            stated.is_none_or(|stated| stated == digest),
            source.error(format!("the source `{name}` does not match its `sha256`")).hint(format!(
                "if you trust what is there now, write `sha256 = \"{}\"`",
                digest.hex()
            ))
        );
        Ok((digest, size))
    }
}

/// The source as it is written, and the repositories in which it would be looked up.
fn ask(source: &Source, variant: &Variant) -> Result<String> {
    let mut words = Vec::from_iter(source.value.ask());
    if let SourceAddress::Sdist { name, .. } = &source.value {
        let indexes = Index::serving(&repos::requested(variant, Ecosystem::Pypi)?, name);
        words.extend(indexes.into_iter().filter_map(|index| Some(index.address?.into())));
    } else if let SourceAddress::Debian(_) = &source.value {
        let repos = repos::requested(variant, Ecosystem::Deb)?.into_values();
        words.extend(repos.flat_map(|repo| repo.address.into_iter().chain(repo.suites)));
    }
    Ok(words.join(" "))
}
