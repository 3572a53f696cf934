//! What `--set` and `--without` change in a spec, and what such an image is called.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;
use crate::base::shell_quoting::join_quoted;
use crate::recipe::spec::Thin;

const THIN_FLAG: &str = "--thin=";

const MAX_SUFFIX_LENGTH: usize = 64;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides {
    pub variables: BTreeMap<String, String>,
    pub without: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thin: Option<Thin>,
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.variables.is_empty() && self.without.is_empty() && self.thin.is_none()
    }

    pub fn includes(&self, other: &Self) -> bool {
        other.variables.iter().all(|(name, value)| self.variables.get(name) == Some(value))
            && other.without.is_subset(&self.without)
            && (other.thin.is_none() || other.thin == self.thin)
    }

    /// The flags, as `make` takes them.
    pub fn arguments(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        for (name, value) in &self.variables {
            arguments.extend(["--set".into(), format!("{name}={value}")]);
        }
        for layer in &self.without {
            arguments.extend(["--without".into(), layer.clone()]);
        }
        arguments.extend(self.thin.map(|thin| format!("{THIN_FLAG}{thin}")));
        arguments
    }

    /// Picks the overrides out of pairs of a flag and its value.
    pub fn from_arguments(arguments: &[String]) -> Self {
        let (thin, pairs) = split_off_thin(arguments);
        let mut overrides = Self { thin, ..Self::default() };
        for [flag, value] in pairs.as_chunks().0 {
            if flag == "--without" {
                overrides.without.insert(value.clone());
            } else if let Some((name, value)) = value.split_once('=').filter(|_| flag == "--set") {
                overrides.variables.insert(name.into(), value.into());
            }
        }
        overrides
    }

    /// The image's name if there is no `--name`. Only the spec as it is written gets the spec's name.
    pub fn image_name(&self, spec: &str) -> String {
        if self.is_empty() {
            return spec.into();
        }
        let variables = self.variables.iter().map(|(name, value)| format!("{name}-{value}"));
        let layers = self.without.iter().map(|layer| format!("without-{layer}"));
        let thin = self.thin.map(|thin| match thin {
            Thin::No => "not-thin",
            Thin::Yes => "thin",
            Thin::All => "thin-all",
        });
        let suffix =
            variables.chain(layers).chain(thin.map(String::from)).collect::<Vec<_>>().join("-");
        // `push` uses the name for a repository, which allows no more than this.
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
        };
        if suffix.len() <= MAX_SUFFIX_LENGTH && suffix.split(['-', '_', '.']).all(is_word) {
            format!("{spec}-{suffix}")
        } else {
            self.hashed_name(spec)
        }
    }

    /// The name to use where the overrides cannot be spelled out.
    pub fn hashed_name(&self, spec: &str) -> String {
        format!("{spec}-{}", Digest::from_value(self).short())
    }
}

/// `--thin=LEVEL` is the one flag of a single word. Returns its level, and the pairs that remain.
pub fn split_off_thin(arguments: &[String]) -> (Option<Thin>, Vec<String>) {
    let level = |word: &String| word.strip_prefix(THIN_FLAG)?.parse().ok();
    let mut pairs = arguments.to_vec();
    let position = pairs.iter().step_by(2).position(|flag| level(flag).is_some());
    (position.and_then(|pair| level(&pairs.remove(2 * pair))), pairs)
}

impl Display for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join_quoted(&self.arguments()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(arguments: &[&str]) -> String {
        let arguments: Vec<_> = arguments.iter().map(ToString::to_string).collect();
        Overrides::from_arguments(&arguments).image_name("app")
    }

    #[test]
    fn plain_overrides_are_spelled_out_in_the_name() {
        assert_eq!(name(&["--gpu", "sm_80"]), "app");
        assert_eq!(
            name(&["--without", "flash-attention", "--set", "python=3.12"]),
            "app-python-3.12-without-flash-attention"
        );
    }

    #[test]
    fn other_values_give_distinct_names_that_a_file_and_a_repository_can_have() {
        let long = format!("v={}", "x".repeat(300));
        let values = ["v=a b", "v=a/b", "v=A", "v=", "v=..", &long];
        let names: BTreeSet<_> = values.iter().map(|value| name(&["--set", value])).collect();
        assert_eq!(names.len(), values.len());
        for name in names {
            let suffix = name.strip_prefix("app-").unwrap();
            assert!(suffix.len() == 12 && suffix.chars().all(|c| c.is_ascii_hexdigit()), "{name}");
        }
    }
}
