//! The things that `check` looks for, and a layer's word that one finding is no fault.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use globset::{GlobBuilder, GlobSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keys;
use super::spanned::Text;
use super::variables::Scope;
use crate::base::diagnostic::Diagnostic;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Check {
    GpuCode,
    KernelFiles,
    MissingLibrary,
    SymbolVersion,
    MissingSymbol,
    TorchAbi,
    RuntimeCopies,
    Permissions,
    NoCompiler,
    Damaged,
    HostGlibc,
    HostMpi,
    HostLibrary,
    NetworkPlugin,
    RocmFlag,
    Requirements,
}

/// Also the form in which an image carries it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiver {
    pub check: Check,
    pub path: String,
    pub reason: String,
}

impl Waiver {
    pub(super) fn evaluate(keys: &keys::Waive, scope: &Scope) -> Result<Self, Diagnostic> {
        let reason = scope.expand(&keys.reason)?;
        if reason.trim().is_empty() {
            return Err(reason.error("the waiver has no reason").hint("say why it is no fault"));
        }
        Ok(Self { check: keys.check, path: path_pattern(&keys.path, scope)?, reason: reason.value })
    }
}

/// Globs for paths in an image. `*` stays within a name, and a folder stands for all that it holds.
pub struct PathPatterns(GlobSet);

impl PathPatterns {
    pub fn new(patterns: &[String]) -> Result<Self, globset::Error> {
        let mut set = GlobSet::builder();
        for pattern in patterns.iter().map(|it| it.trim_end_matches('/')) {
            for glob in [pattern, &format!("{pattern}/**")] {
                set.add(GlobBuilder::new(glob).literal_separator(true).build()?);
            }
        }
        set.build().map(Self)
    }

    /// `path` counts from the root.
    pub fn matches(&self, path: &[u8]) -> bool {
        self.0
            .is_match(OsStr::from_bytes(&[b"/", path.strip_prefix(b"/").unwrap_or(path)].concat()))
    }
}

pub(super) fn path_pattern(text: &Text, scope: &Scope) -> Result<String, Diagnostic> {
    let pattern = scope.expand(text)?.value;
    if !pattern.starts_with('/') {
        return Err(text
            .error(format!("`{pattern}` is not a path in the image"))
            .hint("start it with `/`, or with `/**/` to match in any folder"));
    }
    PathPatterns::new(std::slice::from_ref(&pattern)).map_err(|it| text.error(it.to_string()))?;
    Ok(pattern)
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
