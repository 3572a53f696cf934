//! Holds a finished image's Python packages against what they require, as `pip check` does, and against what
//! its layers said that they supply.

use std::collections::BTreeMap;

use anyhow::Result;
use bstr::ByteSlice;
use pep508_rs::VersionOrUrl;

use crate::format::blob::Stack;
use crate::format::oci::{History, Image};
use crate::ops::check::{Finding, Level};
use crate::ops::resolve::LockedVariant;
use crate::packages::pypi::installed::{BasePython, Distribution};
use crate::packages::pypi::metadata::{in_force, is_met, normal_version, public_version};
use crate::recipe::spec::python::{PypiEntry, marker_environment};
use crate::recipe::spec::{Check, DEFAULT_PATH, Ecosystem, PathPatterns, Variant};

struct Judge<'a> {
    files: &'a Stack,
    python: BasePython,
    variant: &'a Variant,
    /// The step that made each of the image's blobs. Empty for those of the base.
    makers: Vec<String>,
}

/// The findings that no layer waives.
pub fn judge(
    files: &Stack,
    image: &Image,
    LockedVariant { variant, base, .. }: &LockedVariant,
) -> Result<Vec<Finding>> {
    let env = image.config.runtime.variables();
    let Some(python) =
        BasePython::find(files, env.get("PATH").map_or(DEFAULT_PATH, String::as_str))?
    else {
        return Ok(Vec::new());
    };
    let of_base = base.as_ref().map_or(0, |base| base.image.config.rootfs.diff_ids.len());
    let history =
        image.config.history_of_layers().into_iter().filter(|entry| !entry.empty_layer).enumerate();
    let maker = |(number, entry): (usize, History)| {
        entry
            .created_by
            .strip_prefix(History::OURS)
            .filter(|_| number >= of_base)
            .unwrap_or_default()
            .to_owned()
    };
    let judge = Judge { files, python, variant, makers: history.map(maker).collect() };
    let mut findings = judge.supplies();
    findings.extend(judge.requirements()?);
    findings.extend(judge.overlaps()?);
    let waivers = image
        .config
        .runtime
        .waivers()?
        .into_iter()
        .filter(|waiver| waiver.check == Check::Requirements);
    let waived = PathPatterns::new(&waivers.map(|waiver| waiver.path).collect::<Vec<_>>())?;
    findings.retain(|finding| !waived.matches(finding.path.as_bytes()));
    Ok(findings)
}

impl Judge<'_> {
    /// The layer that installed it with a wheel or a script. What conda or a vendor left unmet is theirs.
    fn installer(&self, package: &Distribution) -> Option<&str> {
        let node = self.files.tree.follow(&package.path)?;
        let origin = node.children.values().next().unwrap_or(node).origin;
        let (layer, kind) = self.makers.get(origin.layer)?.split_once(": ")?;
        matches!(kind, "pypi" | "script").then_some(layer)
    }

    fn finding(
        &self,
        level: Level,
        package: &Distribution,
        (message, remedy): (String, String),
    ) -> Finding {
        let layer = self.installer(package).map(String::from);
        let path = format!("/{}", package.path);
        Finding {
            level,
            check: Check::Requirements,
            path,
            message,
            remedy,
            layer,
            package: None,
            waived: None,
        }
    }

    fn supplies(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (layer, supply) in self.variant.supplies(Ecosystem::Pypi) {
            let name = &supply.value.name;
            let version = normal_version(&supply.value.version);
            let missing =
                Distribution { path: self.python.path.to_string(), ..Distribution::default() };
            let (package, problem) = match self.python.distributions.get(name) {
                // With no script, it stands in with the files of other packages.
                None if layer.script.is_none() => continue,
                None => (&missing, format!("has no {name}")),
                Some(found) => {
                    let installed = normal_version(&found.version);
                    let parse = |text: &str| text.parse::<pep440_rs::Version>().ok();
                    if installed == version
                        || parse(public_version(&installed))
                            .is_some_and(|public| Some(public) == parse(&version))
                    {
                        continue;
                    }
                    (found, format!("is {name} {installed}"))
                }
            };
            let message = format!(
                "{problem}, and the layer `{}` says that it supplies {version}",
                layer.name
            );
            findings.push(self.finding(
                Level::Error,
                package,
                (message, "make its script and its `supplies` agree".into()),
            ));
        }
        findings
    }

    fn requirements(&self) -> Result<Vec<Finding>> {
        let markers = marker_environment(&self.python.version.parse()?);
        let asks = self.variant.layers.iter().flat_map(|layer| &layer.pypi.image);
        let exempt: Vec<_> = asks
            .filter_map(|ask| match PypiEntry::parse(ask) {
                PypiEntry::Exclude(text) | PypiEntry::Override(text) => {
                    Some(Ecosystem::Pypi.package_in(text))
                }
                _ => None,
            })
            .collect();
        let supplies = self.variant.supplies(Ecosystem::Pypi);
        let is_direct = |name: &str| {
            self.variant
                .expansion
                .builds
                .iter()
                .any(|build| build.name == name && build.is_direct())
        };
        let mut findings = Vec::new();
        for package in self.python.distributions.values() {
            for mut requirement in in_force(&package.requires, &markers) {
                requirement.marker = pep508_rs::MarkerTree::TRUE;
                requirement.version_or_url.take_if(|wanted| matches!(wanted, VersionOrUrl::Url(_)));
                // A project's own requirements were changed for the target before they were solved.
                if is_direct(&package.name) {
                    let Some(fitted) = self.variant.gpu_rules.fitted(&requirement) else {
                        continue;
                    };
                    requirement = fitted;
                }
                let name = requirement.name.to_string();
                let found = self.python.distributions.get(&name);
                let is_ours = self.installer(package).or_else(|| self.installer(found?)).is_some();
                let supplied = supplies
                    .iter()
                    .find(|(_, supply)| found.is_none() && supply.value.name == name);
                if !is_ours
                    || exempt.contains(&name)
                    || supplied
                        .is_some_and(|(_, supply)| is_met(&requirement, &supply.value.version))
                    || found.is_some_and(|found| is_met(&requirement, &found.version))
                {
                    continue;
                }
                let state = found.map_or("which is not installed".into(), |found| {
                    format!("and {} is installed", found.version)
                });
                let remedy = format!("add `{requirement}` to `pypi`");
                findings.push(self.finding(
                    Level::Error,
                    package,
                    (format!("requires {requirement}, {state}"), remedy),
                ));
            }
        }
        Ok(findings)
    }

    /// Wheels that ship other content under one path.
    fn overlaps(&self) -> Result<Vec<Finding>> {
        let mut owners: BTreeMap<Vec<u8>, (&Distribution, Vec<u8>)> = BTreeMap::new();
        let mut pairs = BTreeMap::new();
        for package in
            self.python.distributions.values().filter(|package| self.installer(package).is_some())
        {
            let record = self.files.read(format!("{}/RECORD", package.path))?.unwrap_or_default();
            for line in record.lines() {
                let [_, hash, path] = line.rsplitn_str(3, ",").collect::<Vec<_>>()[..] else {
                    continue;
                };
                // Careless packages ship their tests and documents at the top. Nothing imports those.
                let is_code =
                    path.ends_with(b".so") || path.ends_with(b".py") && !path.starts_with(b"test");
                if let Some((first, other)) = owners.insert(path.into(), (package, hash.into()))
                    && other != hash
                    && is_code
                {
                    pairs
                        .entry((&first.name, &package.name))
                        .or_insert((package, path.to_str_lossy().into_owned()));
                }
            }
        }
        let findings = pairs.into_iter().map(|((first, second), (package, path))| {
            let message = format!("`{first}` and `{second}` both ship `{path}`, and the one that is installed last wins");
            let remedy = format!("keep one, as with `without = [\"pypi:{first}\"]` in the spec");
            self.finding(Level::Warning, package, (message, remedy))
        });
        Ok(findings.collect())
    }
}
