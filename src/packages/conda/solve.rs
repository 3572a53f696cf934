//! Chooses conda packages, for the image's platform and never the host's.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Seek};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rattler_conda_types::package::DistArchiveIdentifier;
use rattler_conda_types::{
    Channel, GenericVirtualPackage, MatchSpec, PackageName, PackageRecord, ParseStrictness,
    RepoDataRecord,
};
use rattler_repodata_gateway::sparse::{PackageFormatSelection, SparseRepoData};
use rattler_solve::{ChannelPriority, SolveError, SolverImpl, SolverTask, resolvo};
use url::Url;

use super::META_FOLDER;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::format::blob::Stack;
use crate::format::compression::decompress;
use crate::net::fetch::{Fetcher, Missing, join};
use crate::packages::{Candidates, Problem, Solver, Unsolvable};
use crate::recipe::lock::{CONDA_FORGE, Package, RepoRequest};
use crate::recipe::spec::{CONDA_PREFIX, Text};
use crate::storage::scratch::Scratch;
use crate::system::atomic_file::{self, AtomicFile};
use crate::system::host;

const STAND_IN: &str = "file:///";
const SUBDIRS: [&str; 2] = ["linux-64", "noarch"];
/// Any x86-64 processor, and RHEL 8's kernel: the oldest that clusters still run.
const PLATFORM: [&str; 3] = ["__unix=0", "__linux=4.18", "__archspec=1=x86_64"];
/// An index is hundreds of megabytes. Someone who is editing a spec should not fetch it for each edit.
const INDEX_LIFETIME: Duration = Duration::from_mins(30);

pub struct Conda {
    index: Vec<SparseRepoData>,
    virtual_packages: Vec<GenericVirtualPackage>,
    /// The base image's packages, and those that layers supply.
    present: Vec<RepoDataRecord>,
    /// Every record that an answer has held.
    chosen: BTreeMap<Digest, RepoDataRecord>,
    constraints: Vec<MatchSpec>,
    /// Whether an answer has held a package of which some build is for CUDA.
    pub depends_on_cuda: bool,
}

impl Conda {
    pub fn open(
        fetcher: &Fetcher<'_>,
        scratch: &Scratch,
        (channels, refresh): (&BTreeMap<String, RepoRequest>, bool),
        supplied: &BTreeSet<String>,
        base: Option<&Stack>,
    ) -> Result<Self> {
        let mut channels: Vec<_> = channels
            .iter()
            .map(|(name, channel)| (channel.priority, name.as_str(), channel.url()))
            .collect();
        channels.sort();
        if channels.iter().all(|(_, name, _)| *name != CONDA_FORGE) {
            channels.push((None, CONDA_FORGE, None));
        }
        let mut index = Vec::new();
        for (_, name, address) in channels {
            let address = fetcher.mirrors.repo(name, address.as_ref())?;
            let folder = scratch.index_folder(Digest::of(address.as_str()))?;
            let read = read_channel(fetcher, name, &address, &folder, refresh).with_context(|| {
                Diagnostic::failure(format!("cannot fetch the index of the channel `{name}`"))
                    .hint(format!("check the network, or give `{name}` an address under `[mirrors]` in config.toml"))
            });
            index.extend(read?);
        }
        let supplied = PLATFORM.into_iter().chain(supplied.iter().map(String::as_str));
        let supplied = supplied.map(virtual_package).collect::<Result<Vec<_>>>()?;
        let (virtual_packages, built): (Vec<_>, Vec<_>) =
            supplied.into_iter().partition(|it| it.name.as_normalized().starts_with("__"));
        let mut present = base.map(installed).transpose()?.unwrap_or_default();
        present.retain(|old| built.iter().all(|new| new.name != old.package_record.name));
        for GenericVirtualPackage { name, version, build_string } in built {
            let stem = format!("{}-{version}-{build_string}", name.as_normalized());
            present.push(record(PackageRecord::new(name, version, build_string), &stem)?);
        }
        Ok(Self {
            index,
            virtual_packages,
            present,
            chosen: BTreeMap::new(),
            constraints: Vec::new(),
            depends_on_cuda: false,
        })
    }

    /// Makes each of these match specs hold for a package that is installed.
    pub fn constrain<'a>(&mut self, constraints: impl Iterator<Item = &'a String>) -> Result<()> {
        self.constraints =
            constraints.map(|constraint| match_spec(constraint)).collect::<Result<_>>()?;
        Ok(())
    }

    fn records(&self, packages: &[Package]) -> Vec<RepoDataRecord> {
        packages.iter().filter_map(|package| self.chosen.get(&package.digest).cloned()).collect()
    }
}

impl Solver for Conda {
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>> {
        let pinned = [self.records(problem.pinned), self.present.clone()].concat();
        let is_pinned =
            |name: &PackageName| pinned.iter().any(|it| it.package_record.name == *name);
        let mut specs =
            problem.asks.iter().map(|ask| match_spec(ask)).collect::<Result<Vec<_>>>()?;
        specs.extend(pinned.iter().map(|it| MatchSpec::from(it.package_record.name.clone())));

        let (mut available, preferred) = match problem.candidates {
            Candidates::Only(packages) => (self.records(packages), &[][..]),
            Candidates::Preferring(preferred) => {
                let names = specs.iter().filter_map(|spec| spec.name.as_exact().cloned());
                let formats = PackageFormatSelection::PreferConda;
                (
                    SparseRepoData::load_records_recursive(&self.index, names, None, formats)?
                        .concat(),
                    preferred,
                )
            }
        };
        available
            .retain(|record| !is_pinned(&record.package_record.name) && digest(record).is_some());
        for (ask, spec) in problem.asks.iter().zip(&specs) {
            if let Some(channel) = channel_in(ask) {
                let is_named = |record: &RepoDataRecord| {
                    spec.name.as_exact() == Some(&record.package_record.name)
                };
                available.retain(|record| !is_named(record) || channel_of(record) == channel);
            }
        }
        let preferred: BTreeSet<_> = preferred.iter().map(|package| Some(package.digest)).collect();
        let task = SolverTask {
            specs,
            locked_packages: available
                .iter()
                .filter(|it| preferred.contains(&digest(it)))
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
            ..SolverTask::from_iter([&available])
        };
        let records = match resolvo::Solver.solve(task) {
            Err(SolveError::Unsolvable(reasons)) => bail!(Unsolvable(reasons.join("\n"))),
            result => result?.records,
        };

        let names: BTreeSet<_> = records.iter().map(|record| &record.package_record.name).collect();
        let builds = available
            .iter()
            .map(|record| &record.package_record)
            .filter(|build| names.contains(&build.name));
        let mut conditions = builds.flat_map(|build| build.depends.iter().chain(&build.constrains));
        self.depends_on_cuda |= conditions.any(|condition| condition.starts_with("__cuda"));

        let mut packages = Vec::new();
        for record in records.into_iter().filter(|record| !self.present.contains(record)) {
            let package = package(&record).context("the index lacks a package's hash or size")?;
            self.chosen.insert(package.digest, record);
            packages.push(package);
        }
        Ok(packages)
    }
}

/// Refuses what is no match spec, at the place where it was written.
pub fn check_ask(ask: &Text) -> Result<(), Diagnostic> {
    match match_spec(ask) {
        Ok(_) => Ok(()),
        Err(error) => Err(ask
            .error(format!("`{ask}` is not a conda package: {error}"))
            .hint("write `name`, `name=1.2`, `name>=1.2` or `name=1.2=build*`")),
    }
}

/// The channel in `CHANNEL::NAME` or `CHANNEL/SUBDIR::NAME`.
pub fn channel_in(ask: &str) -> Option<&str> {
    let (channel, _) = ask.split_once("::")?;
    let without_subdir =
        SUBDIRS.iter().find_map(|subdir| channel.strip_suffix(subdir)?.strip_suffix('/'));
    Some(without_subdir.unwrap_or(channel).trim())
}

fn match_spec(ask: &str) -> Result<MatchSpec> {
    let named = ask.split_once("::").map_or(ask, |(_, named)| named);
    let spec = MatchSpec::from_str(named, ParseStrictness::Lenient)?;
    if ask.contains("://")
        || spec.channel.is_some()
        || spec.url.is_some()
        || spec.name.as_exact().is_none()
    {
        bail!("ask for a package by its name, and list its channel under `channels`");
    }
    Ok(spec)
}

/// A channel need not have both subdirs.
fn read_channel(
    fetcher: &Fetcher<'_>,
    name: &str,
    address: &Url,
    folder: &Path,
    refresh: bool,
) -> Result<Vec<SparseRepoData>> {
    // It stands for the channel inside rattler, so that no mirror's address reaches a message.
    let channel = Channel::from_url(Url::parse(&format!("{STAND_IN}{name}/"))?);
    let mut index = Vec::new();
    for (number, subdir) in SUBDIRS.into_iter().enumerate() {
        let path = folder.join(subdir);
        let is_fresh = host::age(&path).is_some_and(|age| age < INDEX_LIFETIME);
        if refresh || !is_fresh || address.scheme() == "file" {
            let may_lack = name != CONDA_FORGE && (number == 0 || !index.is_empty());
            match fetch_index(fetcher, &join(address, subdir), &path) {
                Err(error) if error.is::<Missing>() && may_lack => continue,
                fetched => fetched?,
            }
        }
        index.push(SparseRepoData::from_file(channel.clone(), subdir, path, None)?);
    }
    Ok(index)
}

fn channel_of(record: &RepoDataRecord) -> &str {
    let address = record.channel.as_deref().unwrap_or_default();
    address.trim_start_matches(STAND_IN).trim_end_matches('/')
}

fn digest(record: &RepoDataRecord) -> Option<Digest> {
    Some(<[u8; 32]>::from(record.package_record.sha256?).into())
}

fn package(record: &RepoDataRecord) -> Option<Package> {
    let PackageRecord { name, version, subdir, size, .. } = &record.package_record;
    Some(Package {
        name: name.as_normalized().into(),
        version: version.to_string(),
        repo: channel_of(record).into(),
        path: format!("{subdir}/{}", record.identifier),
        size: (*size)?,
        digest: digest(record)?,
    })
}

fn virtual_package(text: &str) -> Result<GenericVirtualPackage> {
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

/// The packages in a base image's prefix.
fn installed(base: &Stack) -> Result<Vec<RepoDataRecord>> {
    let folder = PathBuf::from(CONDA_PREFIX).join(META_FOLDER);
    let listing = base.tree.follow(folder.as_os_str().as_encoded_bytes());
    let mut records = Vec::new();
    for name in
        listing.into_iter().flat_map(|folder| folder.children.keys()).map(ToString::to_string)
    {
        let Some(stem) = name.strip_suffix(".json") else { continue };
        let json =
            base.read(folder.join(&name).as_os_str().as_encoded_bytes())?.unwrap_or_default();
        let damaged = || format!("the base image's `{}` is damaged", folder.join(&name).display());
        records.push(
            record(serde_json::from_slice(&json).with_context(damaged)?, stem)
                .with_context(damaged)?,
        );
    }
    Ok(records)
}

/// A package that is in no index.
fn record(package_record: PackageRecord, stem: &str) -> Result<RepoDataRecord> {
    Ok(RepoDataRecord {
        package_record,
        identifier: DistArchiveIdentifier::try_from_filename(&format!("{stem}.conda"))
            .context("bad name")?,
        url: join(&Url::parse("file:///present/")?, stem),
        channel: None,
    })
}

fn fetch_index(fetcher: &Fetcher<'_>, subdir: &Url, path: &Path) -> Result<()> {
    let download = AtomicFile::new(atomic_file::folder_of(path), atomic_file::WRITABLE)?;
    match fetcher.fetch_index(&join(subdir, "repodata.json.zst"), download.file()) {
        Err(error) if error.is::<Missing>() => {
            fetcher.fetch_index(&join(subdir, "repodata.json"), download.file())
        }
        result => result,
    }?;
    download.file().rewind()?;
    let mut index = AtomicFile::new(atomic_file::folder_of(path), atomic_file::WRITABLE)?;
    io::copy(&mut decompress(BufReader::new(download.file()))?, &mut index)?;
    index.commit(path)
}
