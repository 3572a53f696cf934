//! Locks a variant's packages, asking a solver only when the lock has no answer.

use anyhow::{Result, bail};
use bstr::ByteSlice;

use super::solver_errors::{asks, explain};
use super::{Locker, Policy, closures, python, repos};
use crate::base::digest::Digest;
use crate::base::event::activity;
use crate::base::target::Vendor;
use crate::format::binary::glibc_minor;
use crate::format::blob::Stack;
use crate::image::base_image::BaseImage;
use crate::packages::conda::{self, Conda};
use crate::packages::deb::{Apt, STATUS_PATH};
use crate::packages::pypi::metadata::Metadata;
use crate::packages::pypi::{NeedsMetadata, Pypi};
use crate::recipe::lock::{Lock, Package, Request, Resolution};
use crate::recipe::spec::{Ecosystem, Variant};

const LIBC_PATHS: [&str; 3] =
    ["lib/x86_64-linux-gnu/libc.so.6", "lib64/libc.so.6", "usr/lib/libc.so.6"];
const GLIBC: &str = "__glibc=";
const CUDA: &str = "__cuda=";
const NO_CUDA: &str = "__no_cuda=";

impl Locker<'_> {
    /// `lock` has the variant's packages of the ecosystems before this one.
    pub(super) fn packages(
        &self,
        ecosystem: Ecosystem,
        variant: &Variant,
        base: Option<&BaseImage>,
        lock: &Lock,
        sdists: &[Metadata],
    ) -> Result<Option<Resolution>> {
        let Some(mut request) = Request::of(variant, ecosystem, base.map(|it| it.image.digest()))
        else {
            return Ok(None);
        };
        request.repos = repos::requested(variant, ecosystem)?;
        let deb = |name| lock.packages(Ecosystem::Deb).find(|package| package.name == name);
        if glibc(&request).is_none() {
            request.present.extend(deb("libc6").and_then(|libc| glibc_at(libc.version.as_bytes())));
        }
        if ecosystem == Ecosystem::Conda {
            asks(variant, ecosystem).try_for_each(|(_, ask)| conda::check_ask(ask))?;
            if !request.present.iter().any(|name| name.starts_with(CUDA)) {
                request.present.insert(driver_of(variant));
            }
        } else if ecosystem == Ecosystem::Pypi {
            // The Python, and the packages that count as present, follow from these.
            let conda = lock.conda.iter().flat_map(|it| it.installs.values().flatten());
            let others: std::collections::BTreeSet<_> =
                conda.chain(deb("python3")).map(|it| it.digest).collect();
            request.present.insert(format!("__python={}", Digest::of_value(&others).short()));
        }

        let solve = |request: Request, preferred: &[Package]| {
            let files = self.files_of(base)?;
            let base = base.zip(files.as_ref());
            let files = files.as_ref();
            let fetcher = &self.context.fetcher;
            let scratch = self.context.scratch()?;
            match ecosystem {
                Ecosystem::Deb => self.solve_deb(variant, files, request, preferred),
                Ecosystem::Conda => {
                    let mut present = request.present.clone();
                    present.extend(glibc_of_base(files)?.filter(|_| glibc(&request).is_none()));
                    let refresh =
                        matches!(self.policy, Policy::Update(_)) && self.attempts.conda.is_empty();
                    let mut conda =
                        Conda::open(fetcher, scratch, (&request.repos, refresh), &present, files)?;
                    // A layer that names a build of a framework means it.
                    let is_named = |constraint: &&String| {
                        let name = ecosystem.package_in(constraint);
                        asks(variant, ecosystem).any(|(_, ask)| {
                            ecosystem.package_in(ask) == name && ask.contains("cpu")
                        })
                    };
                    let constraints = &variant.gpu_rules.conda_constraints;
                    if !constraints.iter().any(|constraint| is_named(&constraint)) {
                        conda.constrain(constraints.iter())?;
                    }
                    let mut resolution = closures::solve(&mut conda, request, preferred)?;
                    if !conda.depends_on_cuda {
                        resolution.request.present.remove(&driver_of(variant));
                    }
                    python::refuse_a_second(variant, python::of_base(base)?.as_ref(), &resolution)?;
                    Ok(resolution)
                }
                Ecosystem::Pypi => {
                    let glibc = glibc(&request).cloned().or(glibc_of_base(files)?);
                    let glibc = glibc.and_then(|it| it.rsplit('.').next()?.parse().ok());
                    let setting =
                        self.setting(variant, lock, (python::of_base(base)?, glibc), sdists)?;
                    let mut pypi = Pypi::open(fetcher, scratch.work()?, setting, &request)?;
                    closures::solve(&mut pypi, request, preferred)
                }
            }
        };
        self.resolution(variant, ecosystem, request, solve).map(Some)
    }

    fn solve_deb(
        &self,
        variant: &Variant,
        base: Option<&Stack>,
        request: Request,
        preferred: &[Package],
    ) -> Result<Resolution> {
        let status =
            base.map(|base| base.read(STATUS_PATH)).transpose()?.flatten().unwrap_or_default();
        let repos = self.apt_repos(variant, base)?;
        if let Some((_, ask)) = asks(variant, Ecosystem::Deb).next().filter(|_| repos.is_empty()) {
            bail!(
                ask.error("no repository is declared for Debian packages")
                    .hint("use `base = \"debian-13\"`, or declare one under `[repos.NAME]`")
            );
        }
        let mut apt = Apt::open(
            (&self.context.fetcher, self.context.scratch()?),
            repos,
            &status,
            &request.present,
        )?;
        Ok(Resolution { dates: apt.dates()?, ..closures::solve(&mut apt, request, preferred)? })
    }

    fn resolution(
        &self,
        variant: &Variant,
        ecosystem: Ecosystem,
        request: Request,
        solve: impl FnOnce(Request, &[Package]) -> Result<Resolution>,
    ) -> Result<Resolution> {
        // An answer in which CUDA plays no part serves every target.
        let mut for_any = request.clone();
        for_any.present.remove(&driver_of(variant));
        let answer_in = |lock: &Lock| {
            let answer = |request: &Request| {
                lock.resolutions(ecosystem).iter().find(|resolution| resolution.request == *request)
            };
            answer(&request).or_else(|| answer(&for_any)).cloned()
        };
        let is_outdated = |old: &Resolution| old.packages().any(|it| self.policy.updates(&it.name));
        let old = answer_in(&self.old);
        if let Some(known) =
            answer_in(&self.attempts).or(old.clone().filter(|old| !is_outdated(old)))
        {
            return Ok(known);
        }
        self.allow_change(
            false,
            &format!("the {} packages that are asked for changed", ecosystem.name()),
        )?;

        // Builds for another driver are not kept, and the image's packages count before those of its builds.
        let is_for_another = |name: &String| name.starts_with(CUDA) || name.starts_with(NO_CUDA);
        let fits = |resolution: &&Resolution| {
            resolution
                .request
                .present
                .iter()
                .all(|name| !is_for_another(name) || request.present.contains(name))
        };
        let mut preferred: Vec<Package> = Vec::new();
        for for_builds in [false, true] {
            for (lock, may_update) in [(&self.last, false), (&self.new, false), (&self.old, true)] {
                let tables = lock.resolutions(ecosystem).iter().filter(fits).map(|answer| {
                    if for_builds { &answer.build_installs } else { &answer.installs }
                });
                let packages = tables.flat_map(|table| table.values().flatten());
                preferred.extend(
                    packages
                        .filter(|package| !may_update || !self.policy.updates(&package.name))
                        .cloned(),
                );
            }
        }
        let label = format!("resolve {} packages", ecosystem.name());
        // A solver that stops to have an sdist read has not failed.
        let attempt = || match solve(request, &preferred) {
            Err(error) if error.is::<NeedsMetadata>() => Ok(Err(error)),
            solved => solved.map(Ok),
        };
        let new = activity(self.context.observer, &label, attempt)
            .map_err(|error| explain(error, variant, ecosystem))??;
        // A newer index with the same packages is no change, to the lock or to the image.
        Ok(old
            .filter(|old| {
                (&old.installs, &old.build_installs) == (&new.installs, &new.build_installs)
            })
            .unwrap_or(new))
    }

    pub(super) fn files_of(&self, base: Option<&BaseImage>) -> Result<Option<Stack>> {
        let store = self.context.store;
        base.map(|base| store.stack(&base.import(&self.context.fetcher)?.blobs)).transpose()
    }
}

/// The virtual package that tells conda which CUDA the target's driver runs.
fn driver_of(variant: &Variant) -> String {
    let is_cuda = variant.target.as_ref().is_some_and(|target| target.vendor() == Vendor::Cuda);
    variant
        .newest_runtime()
        .filter(|_| is_cuda)
        .map_or(format!("{NO_CUDA}1"), |release| format!("{CUDA}{release}"))
}

fn glibc(request: &Request) -> Option<&String> {
    request.present.iter().find(|it| it.starts_with(GLIBC))
}

/// `__glibc` at the release that `version` starts with.
fn glibc_at(version: &[u8]) -> Option<String> {
    let mut numbers = version.split(|byte| !byte.is_ascii_digit()).map(ByteSlice::as_bstr);
    Some(format!("{GLIBC}{}.{}", numbers.next()?, numbers.next()?))
}

fn glibc_of_base(base: Option<&Stack>) -> Result<Option<String>> {
    let files = base
        .into_iter()
        .flat_map(|base| LIBC_PATHS.iter().filter_map(|path| base.read(path).transpose()));
    let libc = files.into_iter().next().transpose()?.unwrap_or_default();
    Ok(glibc_minor(&libc).map(|minor| format!("{GLIBC}2.{minor}")))
}
