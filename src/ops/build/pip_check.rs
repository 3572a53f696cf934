//! Checks a finished image's Python packages against their requirements, as `pip check` does, and against
//! what the layers say that they supply.

use std::collections::BTreeMap;

use anyhow::Result;
use bstr::ByteSlice;
use pep508_rs::VersionOrUrl;

use super::assemble_image::created_by;
use crate::format::blob::BlobStack;
use crate::format::oci::Image;
use crate::ops::check::{Finding, Level};
use crate::ops::resolve::LockedVariant;
use crate::packages::pypi::installed::{BasePython, Distribution};
use crate::packages::pypi::metadata::{
    applicable_requirements, is_satisfied_by, normalize_version, public_version,
};
use crate::recipe::plan::{Action, Plan};
use crate::recipe::spec::python::{PypiEntry, marker_environment};
use crate::recipe::spec::{Check, DEFAULT_PATH, Ecosystem, PathPatterns, Variant};

struct PipCheck<'a> {
    files: &'a BlobStack,
    python: BasePython,
    variant: &'a Variant,
    /// For each blob of the image, the layer that made it, if it did so with wheels or a script.
    installers: Vec<Option<&'a str>>,
}

/// Returns the findings that no layer waives. `index` is the position of the variant in `plan`.
pub fn check(
    files: &BlobStack,
    image: &Image,
    locked: &LockedVariant,
    plan: &Plan,
    index: usize,
) -> Result<Vec<Finding>> {
    let env = image.config.runtime.variables();
    let path = env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
    let Some(python) = BasePython::find(files, path)? else { return Ok(Vec::new()) };
    let installers = installers(image, locked, plan, index);
    let check = PipCheck { files, python, variant: &locked.variant, installers };
    let mut findings = check.wrong_supplies();
    findings.extend(check.unmet_requirements()?);
    findings.extend(check.overlapping_wheels()?);

    let waivers = image.config.runtime.waivers()?;
    let waived_paths: Vec<_> = waivers
        .into_iter()
        .filter(|waiver| waiver.check == Check::Requirements)
        .map(|waiver| waiver.path)
        .collect();
    let waived = PathPatterns::new(&waived_paths)?;
    findings.retain(|finding| !waived.matches(finding.path.as_bytes()));
    Ok(findings)
}

/// Matches the image's history with the plan's wheel and script steps. See [`PipCheck::installers`].
fn installers<'a>(
    image: &Image,
    locked: &LockedVariant,
    plan: &'a Plan,
    index: usize,
) -> Vec<Option<&'a str>> {
    let mut layers = BTreeMap::new();
    for step in plan.images[index].stack.iter().map(|&id| &plan.steps[id]) {
        if matches!(step.action, Action::Pypi(_) | Action::Script { .. }) {
            let usage = &step.variants[&index];
            layers.insert(created_by(&usage.name), usage.layer.as_str());
        }
    }
    let base_blobs = locked.base.as_ref().map_or(0, |base| base.image.config.rootfs.diff_ids.len());
    let history = image.config.history_of_blobs();
    let entries = history.iter().filter(|entry| !entry.empty_layer).skip(base_blobs);
    let mut installers = vec![None; base_blobs];
    installers.extend(entries.map(|entry| layers.get(&entry.created_by).copied()));
    installers
}

impl PipCheck<'_> {
    /// The layer that installed `package` with a wheel or a script. Requirements that conda or a base
    /// image left unmet are not the user's fault.
    fn installer(&self, package: &Distribution) -> Option<&str> {
        let node = self.files.tree.follow(&package.path)?;
        let origin = node.children.values().next().unwrap_or(node).origin;
        *self.installers.get(origin.blob)?
    }

    fn finding(
        &self,
        level: Level,
        package: &Distribution,
        message: String,
        remedy: String,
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

    /// Finds the packages that a layer `supplies`, and that are missing or have another version.
    fn wrong_supplies(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (layer, supply) in self.variant.supplies(Ecosystem::Pypi) {
            let name = &supply.value.name;
            let version = normalize_version(&supply.value.version);
            let missing =
                Distribution { path: self.python.path.to_string(), ..Distribution::default() };
            let (package, problem) = match self.python.distributions.get(name) {
                // A layer with no script supplies the name with other packages' files.
                None if layer.script.is_none() => continue,
                None => (&missing, format!("has no {name}")),
                Some(found) => {
                    let installed = normalize_version(&found.version);
                    if is_supplied_version(&installed, &version) {
                        continue;
                    }
                    (found, format!("is {name} {installed}"))
                }
            };
            let message = format!(
                "{problem}, and the layer `{}` says that it supplies {version}",
                layer.name
            );
            let remedy = "make its script and its `supplies` agree".into();
            findings.push(self.finding(Level::Error, package, message, remedy));
        }
        findings
    }

    fn unmet_requirements(&self) -> Result<Vec<Finding>> {
        let markers = marker_environment(&self.python.version.parse()?);
        let entries = self.variant.layers.iter().flat_map(|layer| &layer.pypi.image);
        let exempt: Vec<_> = entries
            .filter_map(|entry| match PypiEntry::parse(entry) {
                PypiEntry::Exclude(text) | PypiEntry::Override(text) => {
                    Some(Ecosystem::Pypi.package_name(text))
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
            for mut requirement in applicable_requirements(&package.requires, &markers) {
                requirement.marker = pep508_rs::MarkerTree::TRUE;
                requirement.version_or_url.take_if(|wanted| matches!(wanted, VersionOrUrl::Url(_)));
                // A project's own requirements were changed for the target before they were solved.
                if is_direct(&package.name) {
                    let Some(fitted) = self.variant.gpu_rules.rewrite_requirement(&requirement)
                    else {
                        continue;
                    };
                    requirement = fitted;
                }
                let name = requirement.name.to_string();
                let found = self.python.distributions.get(&name);
                let involves_a_layer =
                    self.installer(package).or_else(|| self.installer(found?)).is_some();
                let supplied = supplies.iter().find(|(_, supply)| supply.value.name == name);
                let version = match found {
                    Some(found) => Some(&found.version),
                    None => supplied.map(|(_, supply)| &supply.value.version),
                };
                if !involves_a_layer
                    || exempt.contains(&name)
                    || version.is_some_and(|version| is_satisfied_by(&requirement, version))
                {
                    continue;
                }
                let state = found.map_or("which is not installed".into(), |found| {
                    format!("and {} is installed", found.version)
                });
                let message = format!("requires {requirement}, {state}");
                let remedy = format!("add `{requirement}` to `pypi`");
                findings.push(self.finding(Level::Error, package, message, remedy));
            }
        }
        Ok(findings)
    }

    /// Finds pairs of wheels that ship different code under one path.
    fn overlapping_wheels(&self) -> Result<Vec<Finding>> {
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
                if let Some((first, first_hash)) =
                    owners.insert(path.into(), (package, hash.into()))
                    && first_hash != hash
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
            self.finding(Level::Warning, package, message, remedy)
        });
        Ok(findings.collect())
    }
}

/// The installed version may add a local label, such as `+rocm6.3`, to the supplied one.
fn is_supplied_version(installed: &str, supplied: &str) -> bool {
    let parse = |text: &str| text.parse::<pep440_rs::Version>().ok();
    installed == supplied
        || parse(public_version(installed)).is_some_and(|public| Some(public) == parse(supplied))
}
