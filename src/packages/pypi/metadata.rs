//! Parses the metadata of a Python package, from `METADATA` or `PKG-INFO`.

use pep440_rs::Version;
use pep508_rs::{MarkerEnvironment, Requirement, VersionOrUrl};
use serde::{Deserialize, Serialize};

use crate::recipe::spec::Ecosystem;
use crate::recipe::spec::python::parse_requirement;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    pub name: String,
    pub version: String,
    pub requires: Vec<String>,
    pub requires_python: Option<String>,
}

impl Metadata {
    /// Parses `fields`. Older setuptools lists the requirements only in `requires_txt`.
    pub fn parse(fields: &str, requires_txt: Option<&str>) -> Self {
        let mut metadata = Self::default();
        let text = fields.replace("\r\n", "\n");
        let (header, _description) = text.split_once("\n\n").unwrap_or((&text, ""));
        // A line that starts with white space continues the one before it.
        let header = header.replace("\n ", " ").replace("\n\t", " ");
        for (key, value) in header.lines().filter_map(|line| line.split_once(':')) {
            let value = value.trim();
            match key.to_lowercase().as_str() {
                "name" => metadata.name = Ecosystem::Pypi.package_name(value),
                "version" => metadata.version = normalize_version(value),
                "requires-dist" => metadata.requires.push(value.into()),
                "requires-python" => metadata.requires_python = Some(value.into()),
                _ => {}
            }
        }
        if metadata.requires.is_empty() {
            metadata.requires = requires_txt.map(parse_requires_txt).unwrap_or_default();
        }
        metadata
    }
}

/// Parses setuptools' `requires.txt`, where `[EXTRA:MARKER]` says when the lines below it apply.
fn parse_requires_txt(text: &str) -> Vec<String> {
    let mut requires = Vec::new();
    let mut condition = String::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let Some(section) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) else {
            requires.push(format!("{line}{condition}"));
            continue;
        };
        condition = match section.split_once(':').unwrap_or((section, "")) {
            (extra, "") => format!(" ; extra == '{extra}'"),
            ("", marker) => format!(" ; {marker}"),
            (extra, marker) => format!(" ; ({marker}) and extra == '{extra}'"),
        };
    }
    requires
}

/// Returns the normal form of a PEP 440 version, and any other text unchanged.
pub fn normalize_version(version: &str) -> String {
    version.parse::<Version>().map_or(version.into(), |version| version.to_string())
}

/// Returns `version` without its local part, such as `+cu124`.
pub fn public_version(version: &str) -> &str {
    version.split_once('+').map_or(version, |(public, _)| public)
}

/// Returns the requirements among `lines` that apply when no extra is selected.
pub fn applicable_requirements(lines: &[String], markers: &MarkerEnvironment) -> Vec<Requirement> {
    let requirements = lines.iter().filter_map(|line| parse_requirement(line));
    requirements.filter(|requirement| requirement.marker.evaluate(markers, &[])).collect()
}

/// Whether `version` satisfies `requirement`. A version that cannot be parsed always does.
pub fn is_satisfied_by(requirement: &Requirement, version: &str) -> bool {
    match (&requirement.version_or_url, version.parse()) {
        (Some(VersionOrUrl::VersionSpecifier(allowed)), Ok(version)) => allowed.contains(&version),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folded_field_is_read_whole() {
        let fields = "Name: a\r\nLicense: MIT\r\n        Version: 9\r\nRequires-Dist: b ;\r\n extra == 'c'\r\n";
        let metadata = Metadata::parse(fields, None);
        assert_eq!(metadata.version, "");
        assert_eq!(metadata.requires, ["b ; extra == 'c'"]);
    }
}
