//! Ties a solver's words to the layers that asked.

use std::collections::BTreeSet;

use crate::base::diagnostic::Diagnostic;
use crate::packages::Unsolvable;
use crate::recipe::spec::python::PypiEntry;
use crate::recipe::spec::{Ecosystem, Text, Variant};

/// Every ask in the variant, with the layer that makes it.
pub fn asks(variant: &Variant, ecosystem: Ecosystem) -> impl Iterator<Item = (&str, &Text)> {
    variant.layers.iter().flat_map(move |layer| {
        let asks = layer.asks(ecosystem);
        asks.image.iter().chain(&asks.build).map(|ask| (layer.name.as_str(), ask))
    })
}

pub fn explain(error: anyhow::Error, variant: &Variant, ecosystem: Ecosystem) -> anyhow::Error {
    let Some(Unsolvable(explanation)) = error.downcast_ref() else { return error };
    let words = explanation.split(|c: char| !c.is_alphanumeric() && !"-_.+".contains(c));
    let words: BTreeSet<_> =
        words.map(|it| ecosystem.package_in(it.trim_end_matches('.'))).collect();
    let is_named = |ask: &str| {
        Some(ecosystem.package_in(PypiEntry::parse(ask).requirement().unwrap_or_default()))
            .is_some_and(|it| !it.is_empty() && words.contains(&it))
    };

    let problem = format!("no set of {} packages meets what is asked", ecosystem.name());
    let mut diagnostic = Diagnostic::bad_input(problem).quote(explanation);
    for (layer, supply) in
        variant.supplies(ecosystem).into_iter().filter(|(_, it)| is_named(&it.value.name))
    {
        let hint =
            format!("`{}` supplies {} {}", layer.name, supply.value.name, supply.value.version);
        diagnostic = diagnostic.at(&supply.place()).hint(hint);
    }
    for (layer, ask) in asks(variant, ecosystem).filter(|(_, ask)| is_named(ask)) {
        diagnostic = diagnostic.at(&ask.place()).hint(format!("`{layer}` asks for `{ask}`"));
    }
    if variant.base_image.is_some() && ecosystem == Ecosystem::Deb {
        diagnostic = diagnostic
            .hint("the base image's packages keep their versions, unless `deb` names them");
    }
    let is_locked = |ask: &Text| is_named(ask) && ask.file().path().ends_with("uv.lock");
    if asks(variant, ecosystem).any(|(_, ask)| is_locked(ask)) {
        diagnostic = diagnostic.hint("if `uv.lock` is older than `pyproject.toml`, run `uv lock`");
    }
    diagnostic.hint("check the names, and loosen or drop a version").into()
}
