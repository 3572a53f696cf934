//! Locks a variant's Debian and conda packages, asking a solver only when the lock has no answer.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;

use super::{Locker, Policy, closures};
use crate::diagnostic::Diagnostic;
use crate::event::activity;
use crate::fetch::debian_codename;
use crate::layer::Stack;
use crate::lock::{Ecosystem, Lock, Package, RepoRequest, Request, Resolution};
use crate::project;
use crate::source::Unsolvable;
use crate::source::conda::{self, Conda};
use crate::source::deb::{Apt, AptRepo, STATUS_PATH};
use crate::source::image::BaseImage;
use crate::spec::{Repo, Text, Variant};

const DEBIAN_KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";
const LIBC_PATHS: [&str; 3] =
    ["lib/x86_64-linux-gnu/libc.so.6", "lib64/libc.so.6", "usr/lib/libc.so.6"];

impl Locker<'_> {
    pub(super) fn deb(
        &self,
        variant: &Variant,
        base: Option<&BaseImage>,
    ) -> Result<Option<Resolution>> {
        let Some(mut request) =
            Request::of(variant, Ecosystem::Deb, base.map(|it| it.image.digest()))
        else {
            return Ok(None);
        };
        let declared = declared_repos(variant)?;
        let requested = |repo: &Repo| RepoRequest {
            address: repo.address.as_ref().map(ToString::to_string),
            suites: repo.suites.clone(),
            components: repo.components.clone(),
        };
        request.repos =
            declared.iter().map(|(name, repo)| ((*name).clone(), requested(repo))).collect();

        self.resolution(variant, Ecosystem::Deb, request, |request, preferred| {
            let base = self.files_of(base)?;
            let status = base.as_ref().map(|base| base.read(STATUS_PATH)).transpose()?.flatten();
            let repos = self.apt_repos(&declared, base.as_ref())?;
            if repos.is_empty() {
                bail!(
                    asks(variant, Ecosystem::Deb)
                        .next()
                        .expect("a request has asks")
                        .1
                        .error("no repository is declared for Debian packages")
                        .hint("use `base = \"debian-13\"`, or declare one under `[repos.NAME]`")
                );
            }
            let mut apt = Apt::open(self.engine.scratch()?, repos, &status.unwrap_or_default())?;
            Ok(Resolution { dates: apt.dates()?, ..closures::solve(&mut apt, request, preferred)? })
        })
        .map(Some)
    }

    pub(super) fn conda(
        &self,
        variant: &Variant,
        base: Option<&BaseImage>,
        debs: &Lock,
    ) -> Result<Option<Resolution>> {
        let Some(mut request) =
            Request::of(variant, Ecosystem::Conda, base.map(|it| it.image.digest()))
        else {
            return Ok(None);
        };
        asks(variant, Ecosystem::Conda).try_for_each(|(_, ask)| conda::check_ask(ask))?;
        request.present =
            variant.layers.iter().flat_map(|it| it.virtual_packages.clone()).collect();
        let libc = debs.packages(Ecosystem::Deb).find(|package| package.name == "libc6");
        add_glibc(&mut request.present, libc.map(|libc| libc.version.as_bytes()));

        self.resolution(variant, Ecosystem::Conda, request, |request, preferred| {
            let base = self.files_of(base)?;
            let mut present = request.present.clone();
            for path in LIBC_PATHS {
                let libc = base
                    .as_ref()
                    .map(|base| base.read(path))
                    .transpose()?
                    .flatten()
                    .unwrap_or_default();
                add_glibc(
                    &mut present,
                    libc.split_once_str("release version ").map(|(_, rest)| rest),
                );
            }
            let refresh = matches!(self.policy, Policy::Update(_)) && self.new.conda.is_empty();
            let (fetcher, scratch) = (&self.engine.fetcher, self.engine.scratch()?);
            closures::solve(
                &mut Conda::open(fetcher, scratch, refresh, &present, base.as_ref())?,
                request,
                preferred,
            )
        })
        .map(Some)
    }

    fn resolution(
        &self,
        variant: &Variant,
        ecosystem: Ecosystem,
        request: Request,
        solve: impl FnOnce(Request, &[Package]) -> Result<Resolution>,
    ) -> Result<Resolution> {
        let answer_in = |lock: &Lock| {
            lock.resolutions(ecosystem).iter().find(|it| it.request == request).cloned()
        };
        let is_outdated = |old: &Resolution| old.packages().any(|it| self.policy.updates(&it.name));
        let old = answer_in(&self.old);
        if let Some(known) = answer_in(&self.new).or(old.clone().filter(|old| !is_outdated(old))) {
            return Ok(known);
        }
        self.allow_change(
            false,
            &format!("the {} packages that are asked for changed", ecosystem.name()),
        )?;

        let kept =
            self.old.packages(ecosystem).filter(|package| !self.policy.updates(&package.name));
        let preferred: Vec<_> = self.new.packages(ecosystem).chain(kept).cloned().collect();
        let label = format!("resolve {} packages", ecosystem.name());
        let new = activity(self.engine.observer, &label, || solve(request, &preferred))
            .map_err(|error| explain(error, variant, ecosystem))?;
        // A newer index with the same packages is no change, to the lock or to the image.
        Ok(old
            .filter(|old| {
                (&old.installs, &old.build_installs) == (&new.installs, &new.build_installs)
            })
            .unwrap_or(new))
    }

    fn files_of(&self, base: Option<&BaseImage>) -> Result<Option<Stack>> {
        let store = self.engine.store;
        base.map(|base| store.stack(&base.import(&self.engine.fetcher)?.blobs)).transpose()
    }

    /// The declared repositories. A Debian base image brings Debian's own, signed by its keys.
    fn apt_repos(
        &self,
        declared: &BTreeMap<&String, &Repo>,
        base: Option<&Stack>,
    ) -> Result<Vec<AptRepo>> {
        let mut repos = Vec::new();
        let mut add =
            |name: &str, address, suites: &[String], components: &[String], key, accept_expired| {
                let address = self.engine.fetcher.mirrors.repo(name, address)?;
                self.engine.fetcher.permit(&address).context("cannot choose Debian packages")?;
                let accept_expired = accept_expired || self.engine.config.accept_expired;
                let (name, suites, components) = (name.into(), suites.into(), components.into());
                repos.push(AptRepo { name, address, suites, components, key, accept_expired });
                anyhow::Ok(())
            };
        for (name, repo) in declared {
            let location = repo.key.locate(&repo.key.value);
            let key = project::read(&location)?
                .with_context(|| repo.key.error(format!("there is no key at `{location}`")))?;
            add(
                name,
                repo.address.as_ref(),
                &repo.suites,
                &repo.components,
                key,
                repo.accept_expired,
            )?;
        }
        if let Some(base) = base.filter(|_| declared.keys().all(|name| *name != "debian"))
            && let Some((release, key)) =
                base.read("etc/os-release")?.zip(base.read(DEBIAN_KEYRING)?)
            && let Some(suite) = debian_codename(&release.to_str_lossy())
        {
            let main = ["main".into()];
            add(
                "debian",
                None,
                &[suite.into(), format!("{suite}-updates")],
                &main,
                key.clone(),
                false,
            )?;
            add("debian-security", None, &[format!("{suite}-security")], &main, key, false)?;
        }
        Ok(repos)
    }
}

fn declared_repos(variant: &Variant) -> Result<BTreeMap<&String, &Repo>> {
    let mut repos = BTreeMap::new();
    let mut declarers = BTreeMap::new();
    for layer in &variant.layers {
        for (name, repo) in &layer.repos {
            if let Some((earlier, declarer)) =
                repos.insert(name, repo).zip(declarers.insert(name, &layer.name))
                && earlier != repo
                && !layer.sees.contains(declarer)
            {
                bail!(
                    repo.key
                        .error(format!(
                            "`{declarer}` and `{}` mean different repositories by `{name}`",
                            layer.name
                        ))
                        .hint("rename one of them")
                );
            }
        }
    }
    Ok(repos)
}

/// Adds `__glibc` at the release that `version` starts with, unless it is there.
fn add_glibc(present: &mut BTreeSet<String>, version: Option<&[u8]>) {
    if let Some(version) = version.filter(|_| !present.iter().any(|it| it.starts_with("__glibc=")))
    {
        let mut numbers = version.split(|byte| !byte.is_ascii_digit()).map(ByteSlice::as_bstr);
        present.extend(
            numbers
                .next()
                .zip(numbers.next())
                .map(|(major, minor)| format!("__glibc={major}.{minor}")),
        );
    }
}

/// Every ask in the variant, with the layer that makes it.
fn asks(variant: &Variant, ecosystem: Ecosystem) -> impl Iterator<Item = (&str, &Text)> {
    variant.layers.iter().flat_map(move |layer| {
        let asks = ecosystem.asks(layer);
        asks.image.iter().chain(&asks.build).map(|ask| (layer.name.as_str(), ask))
    })
}

/// Ties a solver's words to the layers that asked.
fn explain(error: anyhow::Error, variant: &Variant, ecosystem: Ecosystem) -> anyhow::Error {
    let Some(Unsolvable(explanation)) = error.downcast_ref() else { return error };
    let is_name = |c: char| c.is_alphanumeric() || "-_.+".contains(c);
    let words: BTreeSet<_> =
        explanation.split(|c| !is_name(c)).map(|it| it.trim_end_matches('.')).collect();
    let is_named = |ask: &Text| {
        ask.split(|c| !is_name(c))
            .next()
            .is_some_and(|name| !name.is_empty() && words.contains(name))
    };
    let mut diagnostic = Diagnostic::bad_input(format!(
        "no set of {} packages meets what is asked",
        ecosystem.name()
    ))
    .quote(explanation);
    for (layer, ask) in asks(variant, ecosystem).filter(|(_, ask)| is_named(ask)) {
        diagnostic = diagnostic.at(&ask.place()).hint(format!("`{layer}` asks for `{ask}`"));
    }
    if variant.base_image.is_some() && ecosystem == Ecosystem::Deb {
        diagnostic = diagnostic
            .hint("the base image's packages keep their versions, unless `deb` names them");
    }
    diagnostic.hint("check the names, and loosen or drop a version").into()
}
