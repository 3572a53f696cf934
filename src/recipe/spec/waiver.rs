//! Waivers, by which a layer accepts a finding of `imgbuild check`, and their path patterns.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use globset::{GlobBuilder, GlobSet};
use serde::{Deserialize, Serialize};

use super::check_name::Check;
use super::keys;
use super::spanned::Text;
use super::variables::Scope;
use crate::base::diagnostic::Diagnostic;

/// An accepted finding. An image stores its waivers in this form.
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
        for pattern in patterns.iter().map(|pattern| pattern.trim_end_matches('/')) {
            for glob in [pattern, &format!("{pattern}/**")] {
                set.add(GlobBuilder::new(glob).literal_separator(true).build()?);
            }
        }
        set.build().map(Self)
    }

    /// Matches a path that is relative to the image's root. A leading slash is optional.
    pub fn matches(&self, path: &[u8]) -> bool {
        let absolute = [b"/", path.strip_prefix(b"/").unwrap_or(path)].concat();
        self.0.is_match(OsStr::from_bytes(&absolute))
    }
}

pub(super) fn path_pattern(text: &Text, scope: &Scope) -> Result<String, Diagnostic> {
    let pattern = scope.expand(text)?.value;
    if !pattern.starts_with('/') {
        return Err(text
            .error(format!("`{pattern}` is not a path in the image"))
            .hint("start it with `/`, or with `/**/` to match in any folder"));
    }
    PathPatterns::new(std::slice::from_ref(&pattern))
        .map_err(|error| text.error(error.to_string()))?;
    Ok(pattern)
}
