//! Points a solver's error at the layers and the requirements that it mentions.

use std::collections::BTreeSet;

use super::requirements;
use crate::base::diagnostic::Diagnostic;
use crate::packages::solver::Unsolvable;
use crate::recipe::spec::python::PypiEntry;
use crate::recipe::spec::{Ecosystem, Text, Variant};

/// Turns an [`Unsolvable`] into a diagnostic for the user. Any other error is returned as it is.
pub fn explain(error: anyhow::Error, variant: &Variant, ecosystem: Ecosystem) -> anyhow::Error {
    let Some(Unsolvable(explanation)) = error.downcast_ref() else { return error };
    let words = explanation.split(|c: char| !c.is_alphanumeric() && !"-_.+".contains(c));
    let words: BTreeSet<_> =
        words.map(|word| ecosystem.package_name(word.trim_end_matches('.'))).collect();
    let is_mentioned = |entry: &str| {
        let name =
            ecosystem.package_name(PypiEntry::parse(entry).requirement().unwrap_or_default());
        !name.is_empty() && words.contains(&name)
    };

    let problem = format!("no set of {} packages meets what is asked", ecosystem.name());
    let mut diagnostic = Diagnostic::bad_input(problem).quote(explanation);
    for (layer, supply) in variant
        .supplies(ecosystem)
        .into_iter()
        .filter(|(_, supply)| is_mentioned(&supply.value.name))
    {
        let hint =
            format!("`{}` supplies {} {}", layer.name, supply.value.name, supply.value.version);
        diagnostic = diagnostic.at(&supply.place()).hint(hint);
    }
    for (layer, requirement) in
        requirements(variant, ecosystem).filter(|(_, requirement)| is_mentioned(requirement))
    {
        diagnostic =
            diagnostic.at(&requirement.place()).hint(format!("`{layer}` asks for `{requirement}`"));
    }
    if variant.base_image.is_some() && ecosystem == Ecosystem::Deb {
        diagnostic = diagnostic
            .hint("the base image's packages keep their versions, unless `deb` names them");
    }
    let is_from_uv_lock = |requirement: &Text| {
        is_mentioned(requirement) && requirement.file().path().ends_with("uv.lock")
    };
    if requirements(variant, ecosystem).any(|(_, requirement)| is_from_uv_lock(requirement)) {
        diagnostic = diagnostic.hint("if `uv.lock` is older than `pyproject.toml`, run `uv lock`");
    }
    diagnostic.hint("check the names, and loosen or drop a version").into()
}
