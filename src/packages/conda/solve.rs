//! Chooses conda packages, for the image's platform and never the host's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rattler_conda_types::package::DistArchiveIdentifier;
use rattler_conda_types::{
    GenericVirtualPackage, MatchSpec, PackageName, PackageRecord, ParseStrictness, RepoDataRecord,
};
use rattler_repodata_gateway::sparse::{PackageFormatSelection, SparseRepoData};
use rattler_solve::{ChannelPriority, SolveError, SolverImpl, SolverTask, resolvo};
use url::Url;

use super::META_FOLDER;
use super::channels::{self, SUBDIRS, channel_name};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::blob::BlobStack;
use crate::net::fetch::{Fetcher, join};
use crate::packages::solver::{Candidates, Problem, Solver, Unsolvable};
use crate::recipe::lock::{Package, RepoRequest};
use crate::recipe::spec::{CONDA_PREFIX, Text};
use crate::storage::scratch::Scratch;

/// Packages must run on any x86-64 processor, and on RHEL 8's kernel, the oldest on clusters.
const PLATFORM: [&str; 3] = ["__unix=0", "__linux=4.18", "__archspec=1=x86_64"];

pub struct CondaSolver {
    indexes: Vec<SparseRepoData>,
    virtual_packages: Vec<GenericVirtualPackage>,
    /// The base image's packages, and those that layers supply.
    present: Vec<RepoDataRecord>,
    /// The record of every package in a solution so far.
    chosen: BTreeMap<Digest, RepoDataRecord>,
    constraints: Vec<MatchSpec>,
    /// Whether any solution so far has a package with a build for CUDA.
    pub depends_on_cuda: bool,
}

impl CondaSolver {
    /// `supplied` has `NAME=VERSION` for each virtual package, and each that a layer supplies.
    pub fn new(
        fetcher: &Fetcher<'_>,
        scratch: &Scratch,
        channels: &BTreeMap<String, RepoRequest>,
        refresh: bool,
        supplied: &BTreeSet<String>,
        base: Option<&BlobStack>,
    ) -> Result<Self> {
        let indexes = channels::load(fetcher, scratch, channels, refresh)?;
        let supplied = PLATFORM.into_iter().chain(supplied.iter().map(String::as_str));
        let supplied: Vec<_> = supplied.map(parse_virtual_package).collect::<Result<_>>()?;
        let (virtual_packages, built): (Vec<_>, Vec<_>) = supplied
            .into_iter()
            .partition(|package| package.name.as_normalized().starts_with("__"));
        let mut present = match base {
            Some(base) => installed_records(base)?,
            None => Vec::new(),
        };
        present.retain(|old| built.iter().all(|new| new.name != old.package_record.name));
        for GenericVirtualPackage { name, version, build_string } in built {
            let stem = format!("{}-{version}-{build_string}", name.as_normalized());
            present.push(local_record(PackageRecord::new(name, version, build_string), &stem)?);
        }
        Ok(Self {
            indexes,
            virtual_packages,
            present,
            chosen: BTreeMap::new(),
            constraints: Vec::new(),
            depends_on_cuda: false,
        })
    }

    /// Sets match specs that limit a package if it is installed, but do not install it.
    pub fn set_constraints(&mut self, constraints: &[String]) -> Result<()> {
        self.constraints =
            constraints.iter().map(|constraint| match_spec(constraint)).collect::<Result<_>>()?;
        Ok(())
    }

    fn records(&self, packages: &[Package]) -> Vec<RepoDataRecord> {
        packages.iter().filter_map(|package| self.chosen.get(&package.digest).cloned()).collect()
    }
}

impl Solver for CondaSolver {
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>> {
        let pinned = [self.records(problem.pinned), self.present.clone()].concat();
        let is_pinned =
            |name: &PackageName| pinned.iter().any(|record| record.package_record.name == *name);
        let mut specs: Vec<_> = problem
            .requirements
            .iter()
            .map(|requirement| match_spec(requirement))
            .collect::<Result<_>>()?;
        specs.extend(
            pinned.iter().map(|record| MatchSpec::from(record.package_record.name.clone())),
        );

        let (mut available, preferred) = match problem.candidates {
            Candidates::Only(packages) => (self.records(packages), &[][..]),
            Candidates::Preferring(preferred) => {
                let names = specs.iter().filter_map(|spec| spec.name.as_exact().cloned());
                let formats = PackageFormatSelection::PreferConda;
                let records =
                    SparseRepoData::load_records_recursive(&self.indexes, names, None, formats)?;
                (records.concat(), preferred)
            }
        };
        available
            .retain(|record| !is_pinned(&record.package_record.name) && digest(record).is_some());
        for (requirement, spec) in problem.requirements.iter().zip(&specs) {
            if let Some(channel) = channel_in(requirement) {
                available.retain(|record| {
                    spec.name.as_exact() != Some(&record.package_record.name)
                        || channel_name(record) == channel
                });
            }
        }
        let preferred: BTreeSet<_> = preferred.iter().map(|package| Some(package.digest)).collect();
        let task = SolverTask {
            specs,
            locked_packages: available
                .iter()
                .filter(|record| preferred.contains(&digest(record)))
                .collect(),
            pinned_packages: pinned.iter().collect(),
            constraints: self
                .constraints
                .iter()
                .filter(|constraint| {
                    constraint.name.as_exact().is_some_and(|name| !is_pinned(name))
                })
                .cloned()
                .collect(),
            virtual_packages: self.virtual_packages.clone(),
            channel_priority: ChannelPriority::Flexible,
            ..std::iter::once(&available).collect()
        };
        let solution = match resolvo::Solver.solve(task) {
            Err(SolveError::Unsolvable(reasons)) => bail!(Unsolvable(reasons.join("\n"))),
            result => result?.records,
        };
        self.depends_on_cuda |= has_cuda_build(&solution, &available);

        let mut packages = Vec::new();
        for record in solution.into_iter().filter(|record| !self.present.contains(record)) {
            let package =
                to_package(&record).context("the index lacks a package's hash or size")?;
            self.chosen.insert(package.digest, record);
            packages.push(package);
        }
        Ok(packages)
    }
}

/// Whether any `available` build of a package in `solution` depends on the CUDA driver.
fn has_cuda_build(solution: &[RepoDataRecord], available: &[RepoDataRecord]) -> bool {
    let names: BTreeSet<_> = solution.iter().map(|record| &record.package_record.name).collect();
    available
        .iter()
        .map(|record| &record.package_record)
        .filter(|build| names.contains(&build.name))
        .flat_map(|build| build.depends.iter().chain(&build.constrains))
        .any(|dependency| dependency.starts_with("__cuda"))
}

/// Fails if `requirement` is not a match spec, and points at the place where it was written.
pub fn validate_requirement(requirement: &Text) -> Result<(), Diagnostic> {
    match match_spec(requirement) {
        Ok(_) => Ok(()),
        Err(error) => Err(requirement
            .error(format!("`{requirement}` is not a conda package: {error}"))
            .hint("write `name`, `name=1.2`, `name>=1.2` or `name=1.2=build*`")),
    }
}

/// Returns the channel in `CHANNEL::NAME` or `CHANNEL/SUBDIR::NAME`.
pub fn channel_in(requirement: &str) -> Option<&str> {
    let (channel, _) = requirement.split_once("::")?;
    let without_subdir =
        SUBDIRS.iter().find_map(|subdir| channel.strip_suffix(subdir)?.strip_suffix('/'));
    Some(without_subdir.unwrap_or(channel).trim())
}

fn match_spec(requirement: &str) -> Result<MatchSpec> {
    let without_channel = requirement.split_once("::").map_or(requirement, |(_, rest)| rest);
    let spec = MatchSpec::from_str(without_channel, ParseStrictness::Lenient)?;
    if requirement.contains("://")
        || spec.channel.is_some()
        || spec.url.is_some()
        || spec.name.as_exact().is_none()
    {
        bail!("ask for a package by its name, and list its channel under `channels`");
    }
    Ok(spec)
}

fn digest(record: &RepoDataRecord) -> Option<Digest> {
    Some(<[u8; 32]>::from(record.package_record.sha256?).into())
}

fn to_package(record: &RepoDataRecord) -> Option<Package> {
    let PackageRecord { name, version, subdir, size, .. } = &record.package_record;
    Some(Package {
        name: name.as_normalized().into(),
        version: version.to_string(),
        repo: channel_name(record).into(),
        path: format!("{subdir}/{}", record.identifier),
        size: (*size)?,
        digest: digest(record)?,
    })
}

/// Parses `NAME=VERSION=BUILD`. A part that is missing counts as `0`.
fn parse_virtual_package(text: &str) -> Result<GenericVirtualPackage> {
    let mut parts = text.split('=');
    let mut next = || parts.next().unwrap_or("0");
    let mut parse = || {
        let name = next().parse()?;
        let version = next().parse()?;
        let build_string = next().parse()?;
        anyhow::Ok(GenericVirtualPackage { name, version, build_string })
    };
    parse().with_context(|| {
        Diagnostic::bad_input(format!("`{text}` is not a conda package and its version"))
    })
}

/// Returns the records of the packages in a base image's prefix.
fn installed_records(base: &BlobStack) -> Result<Vec<RepoDataRecord>> {
    let folder = Path::new(CONDA_PREFIX).join(META_FOLDER);
    let Some(node) = base.tree.follow(folder.as_os_str().as_encoded_bytes()) else {
        return Ok(Vec::new());
    };
    let mut records = Vec::new();
    for name in node.children.keys().map(ToString::to_string) {
        let Some(stem) = name.strip_suffix(".json") else { continue };
        let path = folder.join(&name);
        let json = base.read(path.as_os_str().as_encoded_bytes())?.unwrap_or_default();
        let damaged = || format!("the base image's `{}` is damaged", path.display());
        let record = serde_json::from_slice(&json).with_context(damaged)?;
        records.push(local_record(record, stem).with_context(damaged)?);
    }
    Ok(records)
}

/// Makes a record for a package that is in no index.
fn local_record(package_record: PackageRecord, stem: &str) -> Result<RepoDataRecord> {
    Ok(RepoDataRecord {
        package_record,
        identifier: DistArchiveIdentifier::try_from_filename(&format!("{stem}.conda"))
            .context("bad name")?,
        url: join(&Url::parse("file:///present/")?, stem),
        channel: None,
    })
}
