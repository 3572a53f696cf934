//! One thing that `check` has to say about one file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Write};

use serde::{Deserialize, Serialize};

use crate::recipe::spec::Check;

/// Of each level and check. One cause can give hundreds.
const SHOWN: usize = 10;

/// The gravest first.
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
    /// It goes on from the path: "needs `libfoo.so.1`".
    pub message: String,
    pub remedy: String,
    pub layer: Option<String>,
    pub package: Option<String>,
    /// The reason that a layer gave.
    pub waived: Option<String>,
}

impl Finding {
    pub(super) fn says(self, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { message: message.into(), remedy: remedy.into(), ..self }
    }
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
        let package = self.package.iter().map(|package| format!("the {package}"));
        let layer = self.layer.iter().map(|layer| format!("the layer `{layer}`"));
        if let Some(origin) =
            package.chain(layer).reduce(|inner, outer| format!("{inner}, in {outer}"))
        {
            writeln!(f, "  from:   {origin}")?;
        }
        match &self.waived {
            Some(reason) => writeln!(f, "  reason: {reason}"),
            None => writeln!(f, "  remedy: {}", self.remedy),
        }
    }
}

/// The findings for people to read, with no more than a few of each kind.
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
        if findings.len() > SHOWN {
            // The one that names the cause must not be cut off by many that are alike.
            let mut remedies = BTreeSet::new();
            let (firsts, repeats): (Vec<_>, Vec<_>) =
                findings.into_iter().partition(|finding| remedies.insert(&finding.remedy));
            findings = [firsts, repeats].concat();
        }
        text.extend(findings.iter().take(SHOWN).map(ToString::to_string));
        if let more @ 1.. = findings.len().saturating_sub(SHOWN) {
            writeln!(text, "and {more} more of `{check}`, which `imgbuild check --json` lists")
                .ok();
        }
    }
    // A file's names are anyone's text, and must not drive the terminal.
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}
