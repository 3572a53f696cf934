//! The entries of a layer's `pypi` list. An option is an entry too, so the lock records it.

use std::fmt;

use pep440_rs::Version;
use pep508_rs::{MarkerEnvironment, MarkerEnvironmentBuilder, MarkerTree, Requirement};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PypiEntry<'a> {
    Requirement(&'a str),
    /// Limits a package's version, and does not install it.
    Constraint(&'a str),
    /// Replaces whatever any package requires of this one.
    Override(&'a str),
    /// Keeps a package from being installed, even if another requires it.
    Exclude(&'a str),
    /// Builds a package from source. The value is a package's name or `:all:`.
    NoBinary(&'a str),
    OnlyBinary(&'a str),
    ExcludeNewer(&'a str),
    NoIndex,
    Pre,
}

impl<'a> PypiEntry<'a> {
    pub fn parse(text: &'a str) -> Self {
        match text.split_once(' ').unwrap_or((text, "")) {
            ("-c", value) => Self::Constraint(value),
            ("--override", value) => Self::Override(value),
            ("--exclude", value) => Self::Exclude(value),
            ("--no-binary", value) => Self::NoBinary(value),
            ("--only-binary", value) => Self::OnlyBinary(value),
            ("--exclude-newer", value) => Self::ExcludeNewer(value),
            ("--no-index", _) => Self::NoIndex,
            ("--pre", _) => Self::Pre,
            _ => Self::Requirement(text),
        }
    }

    /// The requirement in this entry, if it has one.
    pub fn requirement(self) -> Option<&'a str> {
        match self {
            Self::Requirement(text) | Self::Constraint(text) | Self::Override(text) => Some(text),
            _ => None,
        }
    }

    /// Makes an entry of the same kind for another requirement.
    pub fn with(self, requirement: &'a str) -> Self {
        match self {
            Self::Constraint(_) => Self::Constraint(requirement),
            Self::Override(_) => Self::Override(requirement),
            _ => Self::Requirement(requirement),
        }
    }
}

impl fmt::Display for PypiEntry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requirement(text) => f.write_str(text),
            Self::Constraint(text) => write!(f, "-c {text}"),
            Self::Override(text) => write!(f, "--override {text}"),
            Self::Exclude(name) => write!(f, "--exclude {name}"),
            Self::NoBinary(name) => write!(f, "--no-binary {name}"),
            Self::OnlyBinary(name) => write!(f, "--only-binary {name}"),
            Self::ExcludeNewer(time) => write!(f, "--exclude-newer {time}"),
            Self::NoIndex => f.write_str("--no-index"),
            Self::Pre => f.write_str("--pre"),
        }
    }
}

/// Parses a PEP 508 requirement, and ignores any `--hash` after it.
pub fn parse_requirement(text: &str) -> Option<Requirement> {
    let text = text.split(" --hash").next()?;
    // pep508_rs panics on a name or an extra that ends in a separator.
    let names = text.split(|c| "<>=!~@;(".contains(c)).next()?;
    let mut names = names.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
    if names.any(|name| name.ends_with(['-', '_', '.'])) || has_misplaced_tilde(text) {
        return None;
    }
    text.parse().ok()
}

/// Parses a PEP 508 marker, or says what is wrong with it.
pub fn parse_marker(text: &str) -> Result<MarkerTree, String> {
    if has_misplaced_tilde(text) {
        return Err("`~=` compares only versions".into());
    }
    text.parse::<MarkerTree>().map_err(|error| error.message.to_string())
}

/// The parser panics on a marker such as `'a' ~= os_name`.
fn has_misplaced_tilde(text: &str) -> bool {
    text.match_indices("~=").any(|(at, operator)| {
        let key = text[at + operator.len()..].trim_start();
        text[..at].trim_end().ends_with(['\'', '"'])
            && !["python_version", "python_full_version", "implementation_version"]
                .iter()
                .any(|version| key.starts_with(version))
    })
}

/// The values that environment markers have in an image with this Python.
pub fn marker_environment(python: &Version) -> MarkerEnvironment {
    let part = |number: usize| python.release().get(number).copied().unwrap_or_default();
    let release = format!("{}.{}", part(0), part(1));
    let version = format!("{release}.{}", part(2));
    let values = MarkerEnvironmentBuilder {
        implementation_name: "cpython",
        implementation_version: &version,
        os_name: "posix",
        platform_machine: "x86_64",
        platform_python_implementation: "CPython",
        platform_release: "",
        platform_system: "Linux",
        platform_version: "",
        python_full_version: &version,
        python_version: &release,
        sys_platform: "linux",
    };
    values.try_into().expect("numbers with dots between them are a version")
}
