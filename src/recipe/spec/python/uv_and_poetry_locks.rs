//! Reads `uv.lock` and `poetry.lock`. Each version becomes a constraint, and each commit an origin.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use pep440_rs::Version;
use pep508_rs::ExtraName;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::pyproject::get_normalized;
use super::{Importer, Origin, PypiEntry, parse_marker};
use crate::recipe::spec::packages::Ecosystem;
use crate::recipe::spec::spanned::{File, Text};

#[derive(Deserialize)]
struct UvLock {
    version: u32,
    #[serde(default)]
    package: Vec<UvPackage>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct UvPackage {
    name: String,
    version: Option<String>,
    source: UvSource,
    resolution_markers: Vec<String>,
    dependencies: Vec<Edge>,
    optional_dependencies: BTreeMap<String, Vec<Edge>>,
    dev_dependencies: BTreeMap<String, Vec<Edge>>,
    sdist: Option<HashedFile>,
    wheels: Vec<HashedFile>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HashedFile {
    /// uv writes an address, and Poetry only a name.
    #[serde(alias = "url")]
    file: String,
    hash: String,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct UvSource {
    registry: Option<String>,
    git: Option<String>,
    #[serde(alias = "virtual", alias = "directory")]
    editable: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Edge {
    name: String,
    version: Option<String>,
    source: Option<UvSource>,
    extra: Vec<String>,
    marker: Option<String>,
}

#[derive(Deserialize)]
struct PoetryLock {
    #[serde(default)]
    package: Vec<PoetryPackage>,
}

#[derive(Deserialize)]
struct PoetryPackage {
    name: String,
    version: String,
    markers: Option<toml::Value>,
    #[serde(default)]
    source: PoetrySource,
    #[serde(default)]
    files: Vec<HashedFile>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PoetrySource {
    r#type: String,
    url: String,
    resolved_reference: String,
    subdirectory: String,
}

impl UvLock {
    /// The indexes of the packages that an installation with these extras and groups can reach.
    fn reachable(&self, extras: &[String], groups: &[String]) -> BTreeSet<usize> {
        let is_root = |package: &UvPackage| package.source.editable.as_deref() == Some(".");
        let Some(root) = self.package.iter().find(|package| is_root(package)) else {
            return (0..self.package.len()).collect();
        };
        // uv tells conflicting extras apart by markers with generated names.
        let encoded = |kind: &str, name: &String| {
            format!("{kind}-{}-{}-{name}", root.name.len(), root.name).parse::<ExtraName>().ok()
        };
        let extra_names = extras.iter().filter_map(|name| encoded("extra", name));
        let active: Vec<_> =
            extra_names.chain(groups.iter().filter_map(|name| encoded("group", name))).collect();
        let applies = |edge: &Edge| {
            let marker = edge.marker.as_deref().and_then(|marker| parse_marker(marker).ok());
            let on = |minor| super::marker_environment(&Version::new([3, minor]));
            marker.is_none_or(|marker| (7..30).any(|minor| marker.evaluate(&on(minor), &active)))
        };

        let mut pending: Vec<_> = root.dependencies.iter().collect();
        pending.extend(
            extras
                .iter()
                .filter_map(|extra| get_normalized(&root.optional_dependencies, extra))
                .flatten(),
        );
        pending.extend(
            groups
                .iter()
                .filter_map(|group| get_normalized(&root.dev_dependencies, group))
                .flatten(),
        );
        let mut seen = BTreeSet::new();
        while let Some(edge) = pending.pop() {
            let is_target = |package: &UvPackage| {
                package.name == edge.name
                    && (edge.version.is_none() || edge.version == package.version)
                    && edge.source.as_ref().is_none_or(|source| *source == package.source)
            };
            let Some(index) = self.package.iter().position(is_target) else { continue };
            if !applies(edge) {
                continue;
            }
            let package = &self.package[index];
            if seen.insert((index, "")) {
                pending.extend(&package.dependencies);
            }
            for extra in &edge.extra {
                if seen.insert((index, extra))
                    && let Some(edges) = package.optional_dependencies.get(extra)
                {
                    pending.extend(edges);
                }
            }
        }
        seen.into_iter().map(|(index, _)| index).collect()
    }
}

fn find_package(file: &File, name: &str) -> Text {
    file.find(&format!("name = \"{name}\"\nversion"))
}

impl Importer<'_> {
    pub(super) fn uv_lock(
        &mut self,
        file: &File,
        extras: &[String],
        groups: &[String],
    ) -> Result<()> {
        let lock: UvLock = file.parse()?;
        if lock.version != 1 {
            bail!(
                file.find("version")
                    .error("this `uv.lock` has a newer format")
                    .hint("upgrade imgbuild")
            );
        }
        let reachable = lock.reachable(extras, groups);
        let packages: Vec<_> = reachable.iter().map(|&index| &lock.package[index]).collect();
        for UvPackage { name, version, source, resolution_markers, sdist, wheels, .. } in &packages
        {
            let place = find_package(file, name);
            self.add_hashes(&place, sdist.iter().chain(wheels));
            if let Some(git) = &source.git {
                let (address, commit) = git.rsplit_once('#').unwrap_or((git, "HEAD"));
                let (git, query) = address.split_once('?').unwrap_or((address, ""));
                let mut query = url::form_urlencoded::parse(query.as_bytes());
                let subdirectory =
                    query.find(|(key, _)| key == "subdirectory").map(|(_, folder)| folder.into());
                let origin = Origin::Git {
                    git: git.into(),
                    rev: commit.into(),
                    subdirectory: subdirectory.unwrap_or_default(),
                };
                self.layer.declared.origins.insert(name.clone(), place.with(origin));
            } else if let (Some(version), Some(_)) = (version, &source.registry) {
                let is_forked = packages.iter().filter(|other| other.name == *name).count() > 1;
                let marker = (is_forked && !resolution_markers.is_empty())
                    .then(|| format!("({})", resolution_markers.join(") or (")));
                self.pin(&place, name, version, marker.as_deref());
            }
        }
        Ok(())
    }

    pub(super) fn poetry_lock(&mut self, file: &File) -> Result<()> {
        let lock: PoetryLock = file.parse()?;
        for PoetryPackage { name, version, markers, source, files } in &lock.package {
            let place = find_package(file, name);
            self.add_hashes(&place, files);
            let is_forked = lock.package.iter().filter(|other| other.name == *name).count() > 1;
            let marker = markers.as_ref().map(|markers| markers.get("main").unwrap_or(markers));
            match (source.r#type.as_str(), marker.and_then(toml::Value::as_str)) {
                ("git", _) => {
                    let origin = Origin::Git {
                        git: source.url.clone(),
                        rev: source.resolved_reference.clone(),
                        subdirectory: source.subdirectory.clone(),
                    };
                    let name = Ecosystem::Pypi.package_name(name);
                    self.layer.declared.origins.insert(name, place.with(origin));
                }
                ("" | "legacy", _) if !is_forked => self.pin(&place, name, version, None),
                ("" | "legacy", Some(marker)) => self.pin(&place, name, version, Some(marker)),
                ("" | "legacy", None) => bail!(
                    place
                        .error(format!("the lock has several versions of `{name}`, and does not say which is for Linux"))
                        .hint("run `poetry lock` with Poetry 2 or later")
                ),
                _ => {}
            }
        }
        Ok(())
    }

    fn add_hashes<'f>(&mut self, place: &Text, files: impl IntoIterator<Item = &'f HashedFile>) {
        // Some indexes state only an MD5, which imgbuild does not compute.
        for HashedFile { file, hash } in files {
            let Ok(digest) = hash.parse() else { continue };
            let name =
                percent_decode_str(file.rsplit('/').next().unwrap_or(file)).decode_utf8_lossy();
            self.layer.declared.hashes.entry(name.into()).or_default().push(place.with(digest));
        }
    }

    fn pin(&mut self, place: &Text, name: &str, version: &str, marker: Option<&str>) {
        let marker = marker.map(|marker| format!(" ; {marker}")).unwrap_or_default();
        let pin = format!("{name}=={version}{marker}");
        self.layer.pypi.image.push(place.with(PypiEntry::Constraint(&pin).to_string()));
    }
}
