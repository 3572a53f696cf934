//! Rewrites requirements that were written for one GPU vendor to suit the variant's vendor.

use std::collections::BTreeMap;

use pep440_rs::VersionSpecifier;
use pep508_rs::{Requirement, VersionOrUrl};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{PypiEntry, parse_requirement};
use crate::base::diagnostic::quoted_list;
use crate::recipe::spec::layer::Layer;
use crate::recipe::spec::packages::Ecosystem;
use crate::recipe::spec::spanned::{Location, Text};

/// Rules for the packages that are tied to a GPU vendor. Write a package as `pypi:NAME` or
/// `conda:NAME`. A `*` at the end of a name matches any ending.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct GpuRules {
    /// No other requirement may replace these Python packages, or the packages that are compiled
    /// against them.
    pub frameworks: Vec<String>,
    /// This is the newest release of CUDA or ROCm that runs on the target.
    pub runtime: Option<String>,
    /// These labels, such as `cu*`, mark builds for other vendors. imgbuild removes them from
    /// versions (`+cu124`) and from extras, and skips an index whose address ends in one.
    pub other_builds: Vec<String>,
    /// These packages are not installed for this vendor, even if a project lists them.
    pub leave_out: Vec<String>,
    /// Each package in this table is replaced by the Python package that is given for it.
    pub rename: BTreeMap<String, String>,
    /// A conda package must meet these match specs if it is installed.
    pub conda_constraints: Vec<String>,
    /// These packages work only with another vendor's GPUs, so it is an error to need one.
    pub refuse: Vec<String>,
}

/// Whether `text` matches `pattern`, in which a final `*` matches any ending.
fn matches_pattern(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
}

/// Returns `ECOSYSTEM:NAME` for the package that `requirement` names.
fn key(ecosystem: Ecosystem, requirement: &str) -> String {
    format!("{}:{}", ecosystem.name(), ecosystem.package_name(requirement))
}

/// Applies one variant's rules to layers, and removes the packages that the spec leaves out.
pub struct Rewriter<'a> {
    pub rules: &'a GpuRules,
    /// The packages that the spec leaves out, as `ECOSYSTEM:NAME`.
    pub without: &'a [String],
    /// A note for the user is added here for each change.
    pub changes: &'a mut Vec<String>,
}

impl Rewriter<'_> {
    pub fn rewrite(&mut self, layer: &mut Layer) {
        // A layer's own recipe is not rewritten, since it can use `[when.VENDOR]`.
        let is_top = layer.name == crate::recipe::spec::TOP_LAYER;
        let none = GpuRules::default();
        let rules_at = |location: &Location| {
            let path = location.path();
            let is_recipe = path.extension().is_some_and(|ending| ending == "toml")
                && !path.ends_with("pyproject.toml");
            if is_recipe && !is_top { &none } else { self.rules }
        };
        let is_left_out = |entry: &Text, key: &str| {
            let mut patterns = self.without.iter().chain(&rules_at(entry.file()).leave_out);
            patterns.any(|pattern| matches_pattern(pattern, key))
        };
        let mut note_replacement = |old: &str, new: &str| {
            self.changes.push(format!("`{new}` takes the place of `{old}`"));
        };
        let mut left_out = Vec::new();

        for match_spec in std::mem::take(&mut layer.conda.image) {
            let key = key(Ecosystem::Conda, &match_spec);
            let rules = rules_at(match_spec.file());
            if is_left_out(&match_spec, &key) {
                left_out.push(Ecosystem::Conda.package_name(&match_spec));
            } else if let Some(name) = rules.new_name(&key) {
                let wheel = format!("{name}{}", versions_for_pip(&match_spec));
                note_replacement(&match_spec, &wheel);
                layer.pypi.image.push(match_spec.with(wheel));
            } else if let Some(any_build) = rules.without_other_build(&match_spec) {
                note_replacement(&match_spec, any_build);
                layer.conda.image.push(match_spec.with(any_build.into()));
            } else {
                layer.conda.image.push(match_spec);
            }
        }
        for text in std::mem::take(&mut layer.pypi.image) {
            let entry = PypiEntry::parse(&text);
            match entry.requirement() {
                Some(written) if is_left_out(&text, &key(Ecosystem::Pypi, written)) => {
                    if matches!(entry, PypiEntry::Requirement(_)) {
                        left_out.push(Ecosystem::Pypi.package_name(written));
                    }
                }
                Some(written)
                    if let Some(new) = rules_at(text.file()).rewritten(entry, written) =>
                {
                    note_replacement(written, &new);
                    layer.pypi.image.push(text.with(entry.with(&new).to_string()));
                }
                _ => layer.pypi.image.push(text),
            }
        }
        layer.declared.direct.retain(|direct| {
            let name =
                direct.value.name.clone().unwrap_or_else(|| direct.value.origin.likely_name());
            !self.without.contains(&key(Ecosystem::Pypi, &name))
        });
        layer.indexes.retain(|_, index| {
            let address = &index.value.address;
            let last = address.path().trim_end_matches('/').rsplit('/').next();
            let is_foreign = last.is_some_and(|label| rules_at(index.file()).is_other_build(label));
            if is_foreign {
                self.changes.push(format!("the index `{address}` is not asked"));
            }
            !is_foreign
        });
        if !left_out.is_empty() {
            self.changes.push(format!("{} left out", quoted_list(left_out)));
        }
    }
}

impl GpuRules {
    /// Rewrites `requirement` for this vendor's GPUs. Returns `None` if it is left out.
    pub fn rewrite_requirement(&self, requirement: &Requirement) -> Option<Requirement> {
        let written = requirement.to_string();
        let key = key(Ecosystem::Pypi, &written);
        if self.leave_out.iter().any(|pattern| matches_pattern(pattern, &key)) {
            return None;
        }
        let new = self.rewritten(PypiEntry::Requirement(&written), &written);
        parse_requirement(new.as_ref().unwrap_or(&written))
    }

    fn new_name(&self, key: &str) -> Option<&str> {
        let (_, new) = self.rename.iter().find(|(pattern, _)| matches_pattern(pattern, key))?;
        Some(new.trim_start_matches("pypi:"))
    }

    /// Returns the rewritten requirement, or `None` if it stays as it is. Any `--hash` is dropped,
    /// since it belongs to another build.
    fn rewritten(&self, entry: PypiEntry<'_>, written: &str) -> Option<String> {
        let old = parse_requirement(written)?;
        let mut new = old.clone();
        if let Some(VersionOrUrl::VersionSpecifier(specifiers)) = &mut new.version_or_url {
            let stripped = specifiers.iter().map(|specifier| self.without_other_label(specifier));
            *specifiers = stripped.collect::<Option<_>>()?;
        }
        let renamed = self.new_name(&key(Ecosystem::Pypi, written));
        if let Some(Requirement { name, extras, .. }) = renamed.and_then(parse_requirement) {
            new.name = name;
            new.extras.retain(|extra| !self.is_other_build(extra.as_ref()));
            if new.extras.is_empty() && matches!(entry, PypiEntry::Requirement(_)) {
                new.extras = extras;
            }
        }
        (new != old).then(|| new.to_string())
    }

    /// Removes a local version such as `+cu124` from `specifier`, if it marks another vendor's build.
    fn without_other_label(&self, specifier: &VersionSpecifier) -> Option<VersionSpecifier> {
        let version = specifier.version();
        let segments: Vec<_> = version.local().iter().map(ToString::to_string).collect();
        if segments.is_empty() || !self.is_other_build(&segments.join(".")) {
            return Some(specifier.clone());
        }
        VersionSpecifier::from_version(*specifier.operator(), version.clone().without_local()).ok()
    }

    /// Removes the build string from a framework's match spec, if it names another vendor's build.
    fn without_other_build<'a>(&self, match_spec: &'a str) -> Option<&'a str> {
        let name = Ecosystem::Conda.package_name(match_spec);
        let mut constraints = self.conda_constraints.iter();
        if !constraints.any(|constraint| Ecosystem::Conda.package_name(constraint) == name) {
            return None;
        }
        let (rest, build) = match_spec.trim().rsplit_once(['=', ' '])?;
        build.split(['_', '*']).any(|word| self.is_other_build(word)).then_some(rest)
    }

    /// A `*` in a pattern matches only a version, so that `cu*` matches `cu124` but not `custom`.
    fn is_other_build(&self, label: &str) -> bool {
        self.other_builds.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => {
                label.strip_prefix(start).is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
            }
            None => pattern == label,
        })
    }

    pub fn refuses(&self, ecosystem: Ecosystem, name: &str) -> bool {
        self.refuse.iter().any(|pattern| matches_pattern(pattern, &key(ecosystem, name)))
    }
}

/// Translates the versions in a conda match spec into pip's syntax. The build string is dropped.
fn versions_for_pip(match_spec: &Text) -> String {
    let name = Ecosystem::Conda.package_name(match_spec);
    let rest = match_spec.split_once("::").map_or(&**match_spec, |(_, rest)| rest).trim();
    let rest = rest.get(name.len()..).unwrap_or_default().trim();
    if rest.starts_with(['<', '>', '!', '~']) {
        return rest.replace(' ', "");
    }
    match rest
        .split(['=', ' '])
        .find(|part| !part.is_empty())
        .map(|version| version.trim_end_matches(['.', '*']))
    {
        None | Some("") => String::new(),
        Some(version) if rest.starts_with("==") && !rest.contains('*') => format!("=={version}"),
        Some(version) => format!("=={version}.*"),
    }
}
