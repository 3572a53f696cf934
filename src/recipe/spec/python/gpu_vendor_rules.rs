//! Turns requirements that were written for one GPU vendor into those for the variant's.

use std::collections::BTreeMap;

use pep508_rs::{Requirement, VersionOrUrl};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{PypiEntry, parse_requirement};
use crate::base::diagnostic::quoted_list;
use crate::recipe::spec::layer::Layer;
use crate::recipe::spec::packages::Ecosystem;
use crate::recipe::spec::spanned::{Location, Text};

/// Which packages are tied to a GPU vendor. A package is written `pypi:NAME` or `conda:NAME`, and a `*` at
/// the end of a name stands for any ending.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct GpuRules {
    /// Python packages that no other requirement may replace, nor what is compiled against them.
    pub frameworks: Vec<String>,
    /// The newest release of CUDA or ROCm that runs on the target.
    pub runtime: Option<String>,
    /// The labels of builds for other vendors, such as `cu*`. One is taken off a version (`+cu124`) and out
    /// of a package's extras, and an index whose address ends in one is not asked.
    pub other_builds: Vec<String>,
    /// Packages that are not installed for this vendor, although a project lists them.
    pub leave_out: Vec<String>,
    /// For each package, the Python package that takes its place.
    pub rename: BTreeMap<String, String>,
    /// Match specs that a conda package must meet if it is installed.
    pub conda_constraints: Vec<String>,
    /// Packages that work only with another vendor's GPUs. It is an error to need one.
    pub refuse: Vec<String>,
}

/// Whether `text` is `pattern`, in which a last `*` stands for any ending.
fn fits(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
}

/// `ECOSYSTEM:NAME` for the package that `ask` names.
fn key(ecosystem: Ecosystem, ask: &str) -> String {
    format!("{}:{}", ecosystem.name(), ecosystem.package_in(ask))
}

/// The rules for one variant, and what the spec itself leaves out.
pub struct Rewriter<'a> {
    pub rules: &'a GpuRules,
    /// As `ECOSYSTEM:NAME`.
    pub without: &'a [String],
    /// What was changed, in words.
    pub departures: &'a mut Vec<String>,
}

impl Rewriter<'_> {
    pub fn rewrite(&mut self, layer: &mut Layer) {
        // What a layer's own recipe asks for is meant as it stands, since that can say `[when.VENDOR]`.
        let is_top = layer.name == crate::recipe::spec::TOP_LAYER;
        let none = GpuRules::default();
        let rules_at = |location: &Location| {
            let path = location.path();
            let is_recipe = path.extension().is_some_and(|ending| ending == "toml")
                && !path.ends_with("pyproject.toml");
            if is_recipe && !is_top { &none } else { self.rules }
        };
        let is_left_out = |ask: &Text, key: &str| {
            self.without
                .iter()
                .chain(&rules_at(ask.file()).leave_out)
                .any(|pattern| fits(pattern, key))
        };
        let mut replace = |old: &str, new: &str| {
            self.departures.push(format!("`{new}` takes the place of `{old}`"))
        };
        let mut left_out = Vec::new();

        for ask in std::mem::take(&mut layer.conda.image) {
            let key = key(Ecosystem::Conda, &ask);
            let rules = rules_at(ask.file());
            if is_left_out(&ask, &key) {
                left_out.push(Ecosystem::Conda.package_in(&ask));
            } else if let Some(name) = rules.new_name(&key) {
                let wheel = format!("{name}{}", versions_for_pip(&ask));
                replace(&ask, &wheel);
                layer.pypi.image.push(ask.with(wheel));
            } else if let Some(any_build) = rules.without_other_build(&ask) {
                replace(&ask, any_build);
                layer.conda.image.push(ask.with(any_build.into()));
            } else {
                layer.conda.image.push(ask);
            }
        }
        for text in std::mem::take(&mut layer.pypi.image) {
            let ask = PypiEntry::parse(&text);
            match ask.requirement() {
                Some(written) if is_left_out(&text, &key(Ecosystem::Pypi, written)) => {
                    let is_asked = matches!(ask, PypiEntry::Requirement(_));
                    left_out.extend(is_asked.then(|| Ecosystem::Pypi.package_in(written)));
                }
                Some(written) if let Some(new) = rules_at(text.file()).rewritten(ask, written) => {
                    replace(written, &new);
                    layer.pypi.image.push(text.with(ask.with(&new).to_string()));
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
            self.departures
                .extend(is_foreign.then(|| format!("the index `{address}` is not asked")));
            !is_foreign
        });
        if !left_out.is_empty() {
            self.departures.push(format!("{} left out", quoted_list(left_out)));
        }
    }
}

impl GpuRules {
    /// What stands for `requirement` on this vendor's GPUs. `None` if it is left out.
    pub fn fitted(&self, requirement: &Requirement) -> Option<Requirement> {
        let written = requirement.to_string();
        let is_left_out =
            self.leave_out.iter().any(|pattern| fits(pattern, &key(Ecosystem::Pypi, &written)));
        let new = self.rewritten(PypiEntry::Requirement(&written), &written);
        parse_requirement(new.as_ref().unwrap_or(&written)).filter(|_| !is_left_out)
    }

    fn new_name(&self, key: &str) -> Option<&str> {
        let (_, new) = self.rename.iter().find(|(pattern, _)| fits(pattern, key))?;
        Some(new.trim_start_matches("pypi:"))
    }

    /// `None` if it stays as it is. A hash is another build's, and goes.
    fn rewritten(&self, ask: PypiEntry<'_>, written: &str) -> Option<String> {
        let old = parse_requirement(written)?;
        let mut new = old.clone();
        if let Some(VersionOrUrl::VersionSpecifier(specifiers)) = &mut new.version_or_url {
            let public = specifiers.iter().map(|specifier| {
                let text = specifier.to_string();
                let foreign = text.split_once('+').filter(|(_, label)| self.is_other_build(label));
                foreign.map_or(text.as_str(), |(public, _)| public).to_owned()
            });
            *specifiers = public.collect::<Vec<_>>().join(",").parse().ok()?;
        }
        let renamed = self.new_name(&key(Ecosystem::Pypi, written));
        if let Some(Requirement { name, extras, .. }) = renamed.and_then(parse_requirement) {
            new.name = name;
            new.extras.retain(|extra| !self.is_other_build(extra.as_ref()));
            if new.extras.is_empty() && matches!(ask, PypiEntry::Requirement(_)) {
                new.extras = extras;
            }
        }
        (new != old).then(|| new.to_string())
    }

    /// A framework's match spec less its build, if that is another vendor's.
    fn without_other_build<'a>(&self, ask: &'a str) -> Option<&'a str> {
        let name = Ecosystem::Conda.package_in(ask);
        self.conda_constraints
            .iter()
            .find(|constraint| Ecosystem::Conda.package_in(constraint) == name)?;
        let (rest, build) = ask.trim().rsplit_once(['=', ' '])?;
        build.split(['_', '*']).any(|word| self.is_other_build(word)).then_some(rest)
    }

    /// A `*` in a label stands for a version, so that `cu*` is `cu124` and not `custom`.
    fn is_other_build(&self, label: &str) -> bool {
        self.other_builds.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => {
                label.strip_prefix(start).is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
            }
            None => pattern == label,
        })
    }

    pub fn refuses(&self, ecosystem: Ecosystem, name: &str) -> bool {
        self.refuse.iter().any(|pattern| fits(pattern, &key(ecosystem, name)))
    }
}

/// The versions in a conda match spec, as pip writes them. The build is conda's alone.
fn versions_for_pip(ask: &Text) -> String {
    let name = Ecosystem::Conda.package_in(ask);
    let rest = ask.split_once("::").map_or(&**ask, |(_, rest)| rest).trim();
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
