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
use crate::atomic::{self, Draft};
use crate::compression::decompress;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::fetch::{Fetcher, Missing, join};
use crate::host;
use crate::layer::Stack;
use crate::lock::{CONDA_FORGE, Package};
use crate::scratch::Scratch;
use crate::source::{Candidates, Problem, Solver, Unsolvable};
use crate::spec::{CONDA_PREFIX, Text};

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
}

impl Conda {
    pub fn open(
        fetcher: &Fetcher<'_>,
        scratch: &Scratch,
        refresh: bool,
        supplied: &BTreeSet<String>,
        base: Option<&Stack>,
    ) -> Result<Self> {
        let address = fetcher.mirrors.repo(CONDA_FORGE, None)?;
        let folder = scratch.index_folder(Digest::of(address.as_str()))?;
        let mut index = Vec::new();
        for subdir in SUBDIRS {
            let path = folder.join(subdir);
            let is_fresh = host::age(&path).is_some_and(|age| age < INDEX_LIFETIME);
            if refresh || !is_fresh || address.scheme() == "file" {
                fetch_index(fetcher, &join(&address, subdir), &path)
                    .context("cannot fetch conda-forge's index")?;
            }
            index.push(SparseRepoData::from_file(channel()?, subdir, path, None)?);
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
        Ok(Self { index, virtual_packages, present, chosen: BTreeMap::new() })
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
        let preferred: BTreeSet<_> = preferred.iter().map(|package| Some(package.digest)).collect();
        let task = SolverTask {
            specs,
            locked_packages: available
                .iter()
                .filter(|it| preferred.contains(&digest(it)))
                .collect(),
            pinned_packages: pinned.iter().collect(),
            virtual_packages: self.virtual_packages.clone(),
            channel_priority: ChannelPriority::Disabled,
            ..SolverTask::from_iter([&available])
        };
        let records = match resolvo::Solver.solve(task) {
            Err(SolveError::Unsolvable(reasons)) => bail!(Unsolvable::because(reasons.join("\n"))),
            result => result?.records,
        };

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

fn match_spec(ask: &str) -> Result<MatchSpec> {
    let spec =
        MatchSpec::from_str(ask.trim_start_matches("conda-forge::"), ParseStrictness::Lenient)?;
    if spec.channel.is_some() || spec.url.is_some() || spec.name.as_exact().is_none() {
        bail!("packages come from conda-forge, by name");
    }
    Ok(spec)
}

/// Stands for conda-forge inside rattler, so that no mirror's address reaches a message.
fn channel() -> Result<Channel> {
    Ok(Channel::from_url(Url::parse(&format!("file:///{CONDA_FORGE}/"))?))
}

fn digest(record: &RepoDataRecord) -> Option<Digest> {
    Some(<[u8; 32]>::from(record.package_record.sha256?).into())
}

fn package(record: &RepoDataRecord) -> Option<Package> {
    let PackageRecord { name, version, subdir, size, .. } = &record.package_record;
    Some(Package {
        name: name.as_normalized().into(),
        version: version.to_string(),
        repo: CONDA_FORGE.into(),
        path: format!("{subdir}/{}", record.identifier),
        size: (*size)?,
        digest: digest(record)?,
    })
}

fn virtual_package(text: &str) -> Result<GenericVirtualPackage> {
    let mut parts = text.split('=');
    let mut next = || parts.next().unwrap_or("0");
    let mut parse = || {
        let (name, version, build_string) = (next().parse()?, next().parse()?, next().parse()?);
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
    let download = Draft::new(atomic::folder_of(path), atomic::WRITABLE)?;
    match fetcher.fetch_index(&join(subdir, "repodata.json.zst"), download.file()) {
        Err(error) if error.is::<Missing>() => {
            fetcher.fetch_index(&join(subdir, "repodata.json"), download.file())
        }
        result => result,
    }?;
    download.file().rewind()?;
    let mut index = Draft::new(atomic::folder_of(path), atomic::WRITABLE)?;
    io::copy(&mut decompress(BufReader::new(download.file()))?, &mut index)?;
    index.commit(path)
}
