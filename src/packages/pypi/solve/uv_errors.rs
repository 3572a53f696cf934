//! Finds out why uv failed.

use std::collections::BTreeSet;

use anyhow::Result;

use super::pip_compile::CompileInput;
use super::{NeedsMetadata, PypiSolver};
use crate::base::diagnostic::Diagnostic;
use crate::packages::pypi::PresentKind;
use crate::packages::pypi::index::Index;
use crate::packages::pypi::interpreter::REFUSAL_MESSAGE;
use crate::packages::solver::Unsolvable;
use crate::recipe::spec::Ecosystem;

/// uv prints one of these when the fault lies with the requirements and not with the network.
const UNSOLVABLE_PHRASES: [&str; 3] = ["No solution found", "parse", "conflicting URLs"];

impl PypiSolver<'_> {
    /// uv takes a package to be missing if an index refuses access, so the indexes are asked for the
    /// requirements that its `explanation` mentions.
    pub(super) fn check_access(&self, input: &CompileInput, explanation: &str) -> Result<()> {
        let mentioned = mentioned_packages(explanation);
        let names = input.requirements.iter().map(|entry| Ecosystem::Pypi.package_name(entry));
        for name in names.filter(|name| mentioned.contains(name)) {
            for index in Index::general(&self.repos) {
                index.links(self.fetcher, &name)?;
            }
        }
        Ok(())
    }

    /// Turns what a failed uv printed into a typed error.
    pub(super) fn error_from(&self, stderr: &str) -> anyhow::Error {
        if stderr.contains(REFUSAL_MESSAGE)
            && let Some((name, version)) = failed_build(stderr)
        {
            return NeedsMetadata { name: name.into(), version: version.into() }.into();
        }
        if !UNSOLVABLE_PHRASES.iter().any(|phrase| stderr.contains(phrase)) {
            return Diagnostic::failure("uv cannot read the indexes")
                .quote(stderr)
                .hint("check the network, or name a mirror of `pypi` under `[mirrors]`")
                .into();
        }
        let mut lines: Vec<_> =
            stderr.lines().filter(|line| !line.is_empty()).map(String::from).collect();
        let mentioned = mentioned_packages(stderr);
        for (name, package) in &self.environment.present {
            if package.kind == PresentKind::Preferred || !mentioned.contains(name) {
                continue;
            }
            let remedy = match package.kind {
                PresentKind::Fixed => ", unless the spec's own `pypi` names it",
                _ => "",
            };
            lines.push(format!(
                "{name} {} comes with {}, and no wheel may replace it{remedy}",
                package.version, package.provider
            ));
        }
        Unsolvable(lines.join("\n")).into()
    }
}

/// Returns each word of uv's message as if it were the name of a package.
fn mentioned_packages(message: &str) -> BTreeSet<String> {
    let words = message.split_whitespace().map(|word| word.trim_start_matches('`'));
    words.map(|word| Ecosystem::Pypi.package_name(word)).filter(|name| !name.is_empty()).collect()
}

/// Returns the name and the version of the sdist that uv says it failed to build.
fn failed_build(stderr: &str) -> Option<(&str, &str)> {
    stderr.split("build `").nth(1)?.split('`').next()?.split_once("==")
}
