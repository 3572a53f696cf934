//! A problem that `check` found in one file, and how such problems are printed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Write};

use bstr::BStr;
use serde::{Deserialize, Serialize};

use crate::base::image_path::join;
use crate::image::Files;
use crate::recipe::spec::Check;

/// How many findings of each level and check are printed. One cause can give hundreds.
const MAX_SHOWN: usize = 10;

/// The severity of a finding. The most severe comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Error,
    Warning,
    NotChecked,
    Note,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub check: Check,
    pub path: String,
    /// The rest of a sentence that starts with the path, such as "needs `libfoo.so.1`".
    pub message: String,
    pub remedy: String,
    pub layer: Option<String>,
    pub package: Option<String>,
    /// The reason, if a layer waived this finding.
    pub waived: Option<String>,
}

impl Finding {
    /// Creates a finding about `path`, and looks up the step and the package that it came from.
    pub(super) fn new(
        files: &Files,
        level: Level,
        check: Check,
        path: &BStr,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            level,
            check,
            path: format!("/{path}"),
            message: message.into(),
            remedy: remedy.into(),
            layer: files.created_by(path).cloned(),
            package: owning_package(files, path).map(String::from),
            waived: None,
        }
    }
}

/// A folder counts as belonging to the package of its first child that has one. The root has no package.
fn owning_package<'a>(files: &'a Files, path: &BStr) -> Option<&'a str> {
    if path.is_empty() {
        return None;
    }
    let node = files.tree.get(path);
    node.and_then(|node| node.children.keys().find_map(|name| files.package(&join(path, name))))
        .or_else(|| files.package(path))
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            _ if self.waived.is_some() => "waived",
            Level::Error => "error",
            Level::Warning => "warning",
            Level::NotChecked => "not checked",
            Level::Note => "note",
        };
        writeln!(f, "{level}[{}]: {} {}", self.check, self.path, self.message)?;
        match (&self.package, &self.layer) {
            (Some(package), Some(layer)) => {
                writeln!(f, "  from:   the {package}, in the layer `{layer}`")?;
            }
            (Some(package), None) => writeln!(f, "  from:   the {package}")?,
            (None, Some(layer)) => writeln!(f, "  from:   the layer `{layer}`")?,
            (None, None) => {}
        }
        match &self.waived {
            Some(reason) => writeln!(f, "  reason: {reason}"),
            None => writeln!(f, "  remedy: {}", self.remedy),
        }
    }
}

/// Formats the findings for people to read, with no more than a few of each kind.
pub fn describe<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> String {
    let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for finding in findings {
        kinds
            .entry((finding.waived.is_some(), finding.level, finding.check))
            .or_default()
            .push(finding);
    }
    let mut text = String::new();
    for ((.., check), mut findings) in kinds {
        if findings.len() > MAX_SHOWN {
            // The finding that names the cause must not be crowded out by many that are alike.
            let mut remedies = BTreeSet::new();
            let (firsts, repeats): (Vec<_>, Vec<_>) =
                findings.into_iter().partition(|finding| remedies.insert(&finding.remedy));
            findings = [firsts, repeats].concat();
        }
        text.extend(findings.iter().take(MAX_SHOWN).map(ToString::to_string));
        if let more @ 1.. = findings.len().saturating_sub(MAX_SHOWN) {
            writeln!(text, "and {more} more of `{check}`, which `imgbuild check --json` lists")
                .ok();
        }
    }
    // File names are untrusted, so their control characters must not reach the terminal.
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}
