//! Picks the one file to lock for a package that uv chose, and checks it against required hashes.

use anyhow::{Context, Result, ensure};

use super::PypiSolver;
use super::pip_compile::{CompileInput, PylockFile, PylockPackage};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::packages::pypi::PresentKind;
use crate::packages::pypi::archive::tag_priority;
use crate::packages::pypi::index::{Index, file_name};
use crate::recipe::lock::{BY_URL, Package};
use crate::recipe::spec::Ecosystem;
use crate::recipe::spec::python::PypiEntry;

impl PypiSolver<'_> {
    pub(super) fn lock_package(
        &mut self,
        chosen: PylockPackage,
        input: &CompileInput,
    ) -> Result<Package> {
        let PylockPackage { name, version, mut wheels, sdist } = chosen;
        let present = self.environment.present.get(&name);
        if present.is_some_and(|package| package.kind == PresentKind::Built) {
            return Ok(Package::built(&name, &version));
        }
        let requirements: Vec<_> = input
            .requirements
            .iter()
            .filter_map(|entry| PypiEntry::parse(entry).requirement())
            .filter(|requirement| Ecosystem::Pypi.package_name(requirement) == name)
            .collect();
        // A hash is written as `--hash=sha256:HEX`, or as `#sha256=HEX` in a URL.
        let hashes: Vec<_> = requirements
            .iter()
            .flat_map(|requirement| requirement.split("sha256").skip(1))
            .filter_map(|rest| rest.get(1..65))
            .collect();
        let is_allowed = |hash: &str| hashes.is_empty() || hashes.contains(&hash);
        let may_be_allowed =
            |file: &PylockFile| file.hashes.get("sha256").is_none_or(|hash| is_allowed(hash));

        if input.is_for_image && self.forbids_wheels(&name) {
            wheels.clear();
        }
        let wheel = wheels
            .iter()
            .max_by_key(|wheel| (may_be_allowed(wheel), tag_priority(&file_name(&wheel.url))));
        if let (None, Some(sdist)) = (wheel, &sdist) {
            ensure!(
                may_be_allowed(sdist),
                hash_mismatch(&file_name(&sdist.url), &sdist.hashes["sha256"])
            );
            return Ok(Package::built(&name, &version));
        }
        let path = match wheel {
            Some(wheel) => format!("{name}/{}", file_name(&wheel.url)),
            None => self.direct_url(&requirements, &name)?,
        };
        let package = match self.known.get(&path) {
            Some(known) if self.may_serve(&known.repo, &name) => known.clone(),
            _ => self.with_hash_and_size(name, version, path, wheel)?,
        };
        let hash = package.digest.hex();
        ensure!(is_allowed(&hash), hash_mismatch(package.file_name(), &hash));
        self.known.insert(package.path.clone(), package.clone());
        Ok(package)
    }

    fn forbids_wheels(&self, name: &str) -> bool {
        self.has_option(PypiEntry::NoBinary(name))
            || self.has_option(PypiEntry::NoBinary(":all:"))
                && !self.has_option(PypiEntry::OnlyBinary(name))
    }

    /// Returns the URL of a wheel that is required as `NAME @ URL`, exactly as it was written.
    fn direct_url(&self, requirements: &[&str], name: &str) -> Result<String> {
        let written = requirements.iter().find_map(|requirement| {
            let (_, rest) = requirement.split_once('@')?;
            rest.split_whitespace().next()?.split(['#', ';']).next()
        });
        if let Some(url) = written {
            return Ok(url.into());
        }
        let known = self.known.values().find(|known| known.name == name && known.repo == BY_URL);
        Ok(known.with_context(|| format!("uv chose no wheel of `{name}`"))?.path.clone())
    }

    /// Makes the lock's entry for a wheel. The wheel is fetched now unless its index states both
    /// its hash and its size. `wheel` is `None` if `path` is a direct URL.
    fn with_hash_and_size(
        &self,
        name: String,
        version: String,
        path: String,
        wheel: Option<&PylockFile>,
    ) -> Result<Package> {
        let Some(wheel) = wheel else {
            let (digest, size) = self.fetcher.fetch_unlocked(&path.parse()?)?;
            return Ok(Package { name, version, repo: BY_URL.into(), path, size, digest });
        };
        let index = self.find_index(&name, &path)?;
        let stated = wheel.hashes.get("sha256").and_then(|hash| hash.parse::<Digest>().ok());
        let (digest, size) = match stated.zip(wheel.size) {
            Some(digest_and_size) => digest_and_size,
            None => self.fetcher.fetch_unlocked(&index.file_url(self.fetcher, &path)?)?,
        };
        ensure!(
            stated.is_none_or(|stated| stated == digest),
            "`{path}` does not match the hash that its index states"
        );
        Ok(Package { name, version, repo: index.name, path, size, digest })
    }

    fn may_serve(&self, repo: &str, project: &str) -> bool {
        repo == BY_URL
            || Index::serving(&self.repos, project).iter().any(|index| index.name == repo)
    }

    /// Finds the index that a wheel is from, which uv does not report.
    fn find_index(&self, project: &str, path: &str) -> Result<Index> {
        let mut indexes = Index::private_first(self.fetcher, Index::serving(&self.repos, project))?;
        let last = indexes.pop().context("there is no index")?;
        for index in indexes {
            let links = index.links(self.fetcher, project)?;
            if links.iter().any(|link| path.ends_with(&format!("/{}", link.file))) {
                return Ok(index);
            }
        }
        Ok(last)
    }
}

fn hash_mismatch(file: &str, hash: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("`{file}` has none of the hashes that are asked for"))
        .hint(format!("if you trust it, add `--hash=sha256:{hash}`"))
}
