//! Asks apt which files an installation needs.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use deb822_fast::Deb822;
use jiff::Timestamp;

use super::state::{AptRepo, State};
use crate::lock::Package;
use crate::scratch::Scratch;
use crate::source::{Candidates, Problem, Solver, Unsolvable};

pub struct Apt {
    state: State,
    /// The base image's packages, and their versions.
    present: BTreeMap<String, String>,
}

impl Apt {
    /// `status` is the base image's list of packages, and empty without one.
    pub fn open(scratch: &Scratch, repos: Vec<AptRepo>, status: &[u8]) -> Result<Self> {
        let list =
            Deb822::from_reader(status).context("the base image's package list is damaged")?;
        let installed =
            list.iter().filter(|it| it.get("Status").is_some_and(|it| it.ends_with(" installed")));
        let present =
            installed.filter_map(|it| Some((it.get("Package")?.into(), it.get("Version")?.into())));
        Ok(Self { present: present.collect(), state: State::open(scratch, repos, status)? })
    }

    pub fn dates(&self) -> Result<BTreeMap<String, Timestamp>> {
        self.state.dates()
    }

    /// Solves with the `favoured` versions as the only ones of their packages.
    fn attempt(&self, problem: &Problem<'_>, favoured: &[Package]) -> Result<Vec<Package>> {
        let is_asked =
            |name: &str| problem.asks.iter().any(|ask| ask.split(['=', '/']).next() == Some(name));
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
        let arguments = options.map(String::from).into_iter().chain(problem.asks.iter().cloned());
        let output = self.state.apt_get(arguments.chain(pinned))?;
        let said = output.stdout.to_str_lossy();
        if !output.status.success() {
            let unmet = said.find("The following packages have unmet").map_or("", |at| &said[at..]);
            bail!(Unsolvable(format!("{unmet}{}", output.stderr.to_str_lossy())));
        }
        let files = said.lines().filter(|line| line.starts_with('\''));
        let packages =
            files.map(|line| self.package(line).context("cannot understand apt's answer"));
        let packages: Vec<_> = packages.collect::<Result<_>>()?;
        // An ask for another version overrides a pin on apt's command line.
        match problem.pinned.iter().find(|pinned| !packages.contains(pinned)) {
            Some(Package { name, version, .. }) => {
                bail!(Unsolvable(format!("{name} must stay at {version}")))
            }
            None => Ok(packages),
        }
    }

    /// Reads `'ADDRESS' NAME_VERSION_ARCH.deb SIZE SHA256:HEX`.
    fn package(&self, line: &str) -> Result<Package> {
        let (address, rest) = line[1..].rsplit_once("' ").context("it has no address")?;
        let [file, size, hash] = rest.split(' ').collect::<Vec<_>>()[..] else { bail!("`{rest}`") };
        let file = percent_encoding::percent_decode_str(file).decode_utf8()?;
        let [name, version, _] = file.split('_').collect::<Vec<_>>()[..] else { bail!("`{file}`") };
        let (repo, path) = self.state.locate(address)?;
        let digest =
            hash.strip_prefix("SHA256:").with_context(|| format!("`{name}` has no SHA-256"))?;
        let (name, version, repo) = (name.into(), version.into(), repo.into());
        Ok(Package { name, version, repo, path, size: size.parse()?, digest: digest.parse()? })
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
