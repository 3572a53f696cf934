//! Ties a solver's words to the layers that asked.

use std::collections::BTreeSet;

use crate::diagnostic::Diagnostic;
use crate::source::Unsolvable;
use crate::spec::{Ecosystem, Text, Variant, build_advice};

/// Every ask in the variant, with the layer that makes it.
pub fn asks(variant: &Variant, ecosystem: Ecosystem) -> impl Iterator<Item = (&str, &Text)> {
    variant.layers.iter().flat_map(move |layer| {
        let asks = layer.asks(ecosystem);
        asks.image.iter().chain(&asks.build).map(|ask| (layer.name.as_str(), ask))
    })
}

pub fn explain(error: anyhow::Error, variant: &Variant, ecosystem: Ecosystem) -> anyhow::Error {
    let Some(Unsolvable { explanation, sdist }) = error.downcast_ref() else { return error };
    let words = explanation.split(|c: char| !c.is_alphanumeric() && !"-_.+".contains(c));
    let words: BTreeSet<_> =
        words.map(|it| ecosystem.package_in(it.trim_end_matches('.'))).collect();
    let is_named = |ask: &str| {
        Some(ecosystem.package_in(ask.trim_start_matches("-c ")))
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
    let is_imported = |ask: &Text| !ask.place().file.ends_with("toml") && is_named(ask);
    if ecosystem == Ecosystem::Conda && asks(variant, ecosystem).any(|(_, ask)| is_imported(ask)) {
        diagnostic =
            diagnostic.hint("`channels` is not read: every package comes from conda-forge");
    }
    let remedy = match sdist {
        Some((name, version)) => {
            let advice =
                build_advice(name, version, &format!("{{ pypi = \"{name}=={version}\" }}"));
            format!("`{name}` has no wheel for this image; {advice}")
        }
        None => "check the names, and loosen or drop a version".into(),
    };
    diagnostic.hint(remedy).into()
}
