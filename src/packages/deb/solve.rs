//! Asks apt which files an installation needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use deb822_fast::Deb822;
use jiff::Timestamp;

use super::apt_state::{AptRepo, Listing, State};
use crate::base::diagnostic::Diagnostic;
use crate::net::fetch::Fetcher;
use crate::packages::{Candidates, Problem, Solver, Unsolvable};
use crate::recipe::lock::Package;
use crate::recipe::spec::Ecosystem;
use crate::storage::scratch::Scratch;

pub struct Apt {
    state: State,
    priorities: String,
    /// The base image's packages and those that layers supply, with their versions.
    present: BTreeMap<String, String>,
    supplied: BTreeSet<String>,
}

/// The upstream tarball of the source package `ask`, and the date of the index that lists it.
pub fn upstream_tarball(
    tools: (&Fetcher<'_>, &Scratch),
    repos: Vec<AptRepo>,
    ask: &str,
) -> Result<(Package, Option<Timestamp>)> {
    let state = State::open(tools, repos, Listing::Sources, b"")?;
    let output =
        state.apt_get(["source", "--print-uris", "--quiet", "--only-source", "--", ask])?;
    let said = output.stdout.to_str_lossy();
    let is_upstream = |line: &&str| {
        let file = line.split(' ').nth(1).unwrap_or_default();
        line.starts_with('\'')
            && file.contains(".tar.")
            && ![".debian.", ".orig-", ".asc"].iter().any(|it| file.contains(it))
    };
    let line = said.lines().find(is_upstream).with_context(|| {
        Diagnostic::bad_input(format!("the repositories have no source package `{ask}`"))
            .quote(&output.stderr.to_str_lossy())
            .hint("write `NAME` or `NAME=VERSION`, as in the `Source` field of one of its packages")
    })?;
    let package = package(&state, line)?;
    let date = state.dates()?.remove(&package.repo);
    Ok((package, date))
}

impl Apt {
    /// `status` is the base image's list of packages, and empty without one. `supplied` are `NAME=VERSION`.
    pub fn open(
        tools: (&Fetcher<'_>, &Scratch),
        repos: Vec<AptRepo>,
        status: &[u8],
        supplied: &BTreeSet<String>,
    ) -> Result<Self> {
        let supplied: BTreeMap<_, _> =
            supplied.iter().filter_map(|it| it.split_once('=')).collect();
        let is_kept = |record: &&str| {
            supplied.keys().all(|name| !record.starts_with(&format!("Package: {name}\n")))
        };
        let stand_ins = supplied
            .iter()
            .map(|(name, version)| super::control(name, version) + "Status: install ok installed");
        let status = Vec::from_iter(
            status.to_str_lossy().split("\n\n").filter(is_kept).map(String::from).chain(stand_ins),
        );
        let status = (status.join("\n\n") + "\n").trim_start().to_owned();

        let list = Deb822::from_reader(status.as_bytes())
            .context("the base image's package list is damaged")?;
        let state = State::open(tools, repos, Listing::Binaries, status.as_bytes())?;
        let supplied = supplied.into_keys().map(String::from).collect();
        Ok(Self {
            present: super::installed(&list).collect(),
            supplied,
            priorities: state.priorities()?,
            state,
        })
    }

    pub fn dates(&self) -> Result<BTreeMap<String, Timestamp>> {
        self.state.dates()
    }

    /// Solves with the `favoured` versions as the only ones of their packages.
    fn attempt(&self, problem: &Problem<'_>, favoured: &[Package]) -> Result<Vec<Package>> {
        let asks = problem
            .asks
            .iter()
            .filter(|ask| !self.supplied.contains(&Ecosystem::Deb.package_in(ask)));
        let is_asked = |name: &str| asks.clone().any(|ask| Ecosystem::Deb.package_in(ask) == name);
        let held = self.present.iter().filter(|(name, _)| !is_asked(name));
        let chosen = problem.pinned.iter().chain(favoured).map(|it| (&it.name, &it.version));
        let mut preferences = String::new();
        // The first pin of a package wins, so one that was asked for replaces the base image's.
        let mut pins = BTreeMap::new();
        for (name, version) in chosen.chain(held) {
            pins.entry(name).or_insert(version);
        }
        for (name, version) in pins {
            writeln!(preferences, "Package: {name}\nPin: version {version}\nPin-Priority: 1001\n")?;
        }
        if matches!(problem.candidates, Candidates::Only(_)) {
            preferences.push_str("Package: *\nPin: version *\nPin-Priority: -1\n");
        } else {
            preferences.push_str(&self.priorities);
        }
        self.state.write("preferences", preferences)?;

        let options = [
            "install",
            "--print-uris",
            "--quiet",
            "--yes",
            "--no-remove",
            "--allow-downgrades",
            "--",
        ];
        let pinned = problem.pinned.iter().map(|it| format!("{}={}", it.name, it.version));
        let arguments = options.map(String::from).into_iter().chain(asks.cloned());
        let output = self.state.apt_get(arguments.chain(pinned))?;
        let said = output.stdout.to_str_lossy();
        if !output.status.success() {
            let unmet = said.find("The following packages have unmet").map_or("", |at| &said[at..]);
            bail!(Unsolvable(format!("{unmet}{}", output.stderr.to_str_lossy())));
        }
        let files = said.lines().filter(|line| line.starts_with('\''));
        let packages =
            files.map(|line| package(&self.state, line).context("cannot understand apt's answer"));
        let packages: Vec<_> = packages.collect::<Result<_>>()?;
        // An ask for another version overrides a pin on apt's command line.
        match problem.pinned.iter().find(|pinned| !packages.contains(pinned)) {
            Some(Package { name, version, .. }) => {
                bail!(Unsolvable(format!("{name} must stay at {version}")))
            }
            None => Ok(packages),
        }
    }
}

impl Solver for Apt {
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>> {
        match problem.candidates {
            Candidates::Only(packages) | Candidates::Preferring(packages @ []) => {
                self.attempt(problem, packages)
            }
            // apt cannot bend a pin, so old versions are kept all together or not at all.
            Candidates::Preferring(old) => {
                self.attempt(problem, old).or_else(|_| self.attempt(problem, &[]))
            }
        }
    }
}

/// Reads `'ADDRESS' NAME_VERSION_ARCH.deb SIZE SHA256:HEX`.
fn package(state: &State, line: &str) -> Result<Package> {
    let (address, rest) = line[1..].rsplit_once("' ").context("it has no address")?;
    let [file, size, hash] = rest.split(' ').collect::<Vec<_>>()[..] else { bail!("`{rest}`") };
    let file = percent_encoding::percent_decode_str(file).decode_utf8()?;
    let [name, version, ..] = file.split('_').collect::<Vec<_>>()[..] else { bail!("`{file}`") };
    let (repo, path) = state.locate(address)?;
    let digest =
        hash.strip_prefix("SHA256:").with_context(|| format!("`{name}` has no SHA-256"))?;
    let name = name.into();
    let version = version.into();
    let repo = repo.into();
    Ok(Package { name, version, repo, path, size: size.parse()?, digest: digest.parse()? })
}
