//! From a package in uv's answer to the one file that is locked.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::index::{Index, file_name};
use super::pip_compile::Question;
use super::{Hold, Pypi};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::recipe::lock::{BY_URL, Package};
use crate::recipe::spec::Ecosystem;
use crate::recipe::spec::python::PypiEntry;

#[derive(Deserialize)]
pub struct Chosen {
    pub name: String,
    #[serde(default)]
    pub version: String,
    #[serde(default)]
    wheels: Vec<Distribution>,
    sdist: Option<Distribution>,
}

#[derive(Deserialize)]
struct Distribution {
    #[serde(alias = "path")]
    url: String,
    size: Option<u64>,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
}

impl Pypi<'_> {
    pub(super) fn package(&mut self, chosen: Chosen, question: &Question) -> Result<Package> {
        let Chosen { name, version, mut wheels, sdist } = chosen;
        if self.setting.present.get(&name).is_some_and(|package| package.hold == Hold::Built) {
            return Ok(Package::built(&name, &version));
        }
        let asks = question.asks.iter().filter_map(|ask| PypiEntry::parse(ask).requirement());
        let asks: Vec<_> = asks.filter(|ask| Ecosystem::Pypi.package_in(ask) == name).collect();
        let hashes = asks.iter().flat_map(|ask| ask.split("sha256").skip(1));
        let hashes: Vec<_> = hashes.filter_map(|rest| rest.get(1..65)).collect();
        let is_listed = |hash: &str| hashes.is_empty() || hashes.contains(&hash);
        let may_be_listed =
            |file: &Distribution| file.hashes.get("sha256").is_none_or(|hash| is_listed(hash));
        let unlisted = |file: &str, hash: &str| {
            Diagnostic::bad_input(format!("`{file}` has none of the hashes that are asked for"))
                .hint(format!("if you trust it, add `--hash=sha256:{hash}`"))
        };

        let no_binary = |name| {
            question.is_for_image && self.options.contains(&PypiEntry::NoBinary(name).to_string())
        };
        let only_binary = self.options.contains(&PypiEntry::OnlyBinary(&name).to_string());
        if no_binary(&name) || no_binary(":all:") && !only_binary {
            wheels.clear();
        }
        let wheel =
            wheels.iter().max_by_key(|wheel| (may_be_listed(wheel), rank(&file_name(&wheel.url))));
        if let (None, Some(sdist)) = (wheel, &sdist) {
            ensure!(
                may_be_listed(sdist),
                unlisted(&file_name(&sdist.url), &sdist.hashes["sha256"])
            );
            return Ok(Package::built(&name, &version));
        }
        let path = match wheel {
            Some(wheel) => format!("{name}/{}", file_name(&wheel.url)),
            None => self.address_in(&asks, &name)?,
        };
        let package = match self.known.get(&path).filter(|known| self.may_serve(&known.repo, &name))
        {
            Some(known) => known.clone(),
            None => self.measured(name, version, path, wheel)?,
        };
        ensure!(
            is_listed(&package.digest.hex()),
            unlisted(package.file_name(), &package.digest.hex())
        );
        Ok(self.known.entry(package.path.clone()).insert_entry(package).get().clone())
    }

    /// The address of a wheel that is asked for by that.
    fn address_in(&self, asks: &[&str], name: &str) -> Result<String> {
        let written = asks.iter().find_map(|ask| {
            ask.split_once('@')?.1.split_whitespace().next()?.split(['#', ';']).next()
        });
        let known = || self.known.values().find(|known| known.name == name && known.repo == BY_URL);
        let address = written.or_else(|| Some(&known()?.path));
        Ok(address.with_context(|| format!("uv chose no wheel of `{name}`"))?.into())
    }

    /// A wheel is fetched now if its index does not state its hash and its size.
    fn measured(
        &self,
        name: String,
        version: String,
        path: String,
        wheel: Option<&Distribution>,
    ) -> Result<Package> {
        let index = wheel.map(|_| self.index_with(&name, &path)).transpose()?;
        let stated = wheel.and_then(|wheel| {
            Some((wheel.hashes.get("sha256")?.parse::<Digest>().ok()?, wheel.size))
        });
        let (digest, size) = match (stated, &index) {
            (Some((digest, Some(size))), _) => (digest, size),
            (_, Some(index)) => {
                self.fetcher.fetch_unlocked(&index.address_of(self.fetcher, &path)?)?
            }
            (_, None) => self.fetcher.fetch_unlocked(&path.parse()?)?,
        };
        ensure!(
            stated.is_none_or(|(stated, _)| stated == digest),
            "`{path}` does not match the hash that its index states"
        );
        let repo = index.map_or(BY_URL.into(), |index| index.name);
        Ok(Package { name, version, repo, path, size, digest })
    }

    fn may_serve(&self, repo: &str, project: &str) -> bool {
        repo == BY_URL
            || Index::serving(&self.repos, project).iter().any(|index| index.name == repo)
    }

    /// uv does not say which index a wheel is from.
    fn index_with(&self, project: &str, path: &str) -> Result<Index> {
        let mut indexes = Index::serving(&self.repos, project);
        let last = indexes.pop().context("there is no index")?;
        for index in indexes {
            if index
                .links(self.fetcher, project)?
                .iter()
                .any(|link| path.ends_with(&format!("/{}", link.file)))
            {
                return Ok(index);
            }
        }
        Ok(last)
    }
}

/// Among wheels that all fit, pip prefers the one for this very Python, and then the newest platform.
fn rank(file: &str) -> impl Ord + use<> {
    let mut tags = file.trim_end_matches(".whl").rsplit('-');
    let [platform, abi, python] = [(); 3].map(|()| tags.next().unwrap_or_default());
    let number = |text: &str| {
        text.split(|c: char| !c.is_ascii_digit()).next().and_then(|it| it.parse::<u32>().ok())
    };
    let glibc = platform.split("manylinux_2_").skip(1).filter_map(number).max();
    (
        abi.starts_with("cp"),
        abi == "abi3",
        python.strip_prefix("cp3").and_then(number),
        platform != "any",
        glibc,
        file.to_owned(),
    )
}
