//! Variables: which value wins, how `{{name}}` is substituted, and the check that each one set is used.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::Selection;
use super::keys::Recipe;
use super::spanned::Text;
use crate::base::diagnostic::{Diagnostic, nearest};

/// The variables that one layer can read.
#[derive(Default)]
pub struct Scope {
    pub values: BTreeMap<String, String>,
    read: RefCell<BTreeSet<String>>,
}

impl Scope {
    /// `overrides`, from the spec and from `--set`, win over what solving has `chosen` for the layer,
    /// which wins over the layer's own defaults.
    pub fn for_layer(
        layer: &Recipe,
        chosen: Option<&BTreeMap<String, String>>,
        overrides: &BTreeMap<String, String>,
    ) -> Self {
        let mut values: BTreeMap<_, _> = defaults(layer).collect();
        values.extend(chosen.cloned().unwrap_or_default());
        values.extend(overrides.clone());
        Self { values, ..Self::default() }
    }

    /// Adds the defaults of a needed layer, for the variables that have no value yet.
    pub fn inherit(&mut self, defaults: &BTreeMap<String, String>) {
        for (name, value) in defaults {
            self.values.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }

    /// Replaces each `{{name}}` in `text`. A value is inserted as it is, and not expanded again.
    /// `{{{{` stands for a literal `{{`.
    pub fn expand(&self, text: &Text) -> Result<Text, Diagnostic> {
        let mut expanded = String::new();
        let mut rest = &text[..];
        while let Some((before, after)) = rest.split_once("{{") {
            if let Some(after) = after.strip_prefix("{{") {
                expanded.extend([before, "{{"]);
                rest = after;
                continue;
            }
            let Some((name, after)) = after.split_once("}}") else {
                return Err(text
                    .error("`{{` is never closed")
                    .hint("write `{{name}}` for a variable, or `{{{{` for a literal `{{`"));
            };
            let name = name.trim();
            let Some(value) = self.values.get(name) else {
                let names: Vec<_> = self.values.keys().cloned().collect();
                let error = Diagnostic::unknown("variable", name, &names).at(&text.place()).hint(
                    "a variable is declared in `vars`, here or in a layer that this one needs",
                );
                return Err(match nearest(name, &names) {
                    Some(_) => error,
                    None => error.hint("for a literal `{{`, write `{{{{`"),
                });
            };
            self.read.borrow_mut().insert(name.into());
            expanded.extend([before, value]);
            rest = after;
        }
        expanded.push_str(rest);
        if expanded.contains('\0') {
            return Err(text.error("a value cannot hold a NUL character"));
        }
        Ok(text.with(expanded))
    }

    pub fn expand_all(&self, texts: &[Text]) -> Result<Vec<Text>, Diagnostic> {
        texts.iter().map(|text| self.expand(text)).collect()
    }

    pub fn expand_strings(&self, texts: &[Text]) -> Result<Vec<String>, Diagnostic> {
        texts.iter().map(|text| Ok(self.expand(text)?.value)).collect()
    }

    pub fn expand_option(&self, text: Option<&Text>) -> Result<Option<Text>, Diagnostic> {
        text.map(|text| self.expand(text)).transpose()
    }
}

pub fn defaults(recipe: &Recipe) -> impl Iterator<Item = (String, String)> {
    recipe.vars.iter().map(|(name, value)| (name.value.clone(), value.value.clone()))
}

/// The layers that were visited and the variables that they declare or read, over all variants.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    layers: BTreeSet<String>,
    variables: BTreeSet<String>,
}

impl Usage {
    pub fn record_layer(&mut self, name: &str, layer: &Recipe) {
        self.layers.insert(name.into());
        self.variables.extend(declared(layer).map(|name| name.value.clone()));
    }

    pub fn extend(&mut self, other: &Self) {
        self.layers.extend(other.layers.iter().cloned());
        self.variables.extend(other.variables.iter().cloned());
    }

    pub fn record_reads(&mut self, scope: &Scope) {
        self.variables.append(&mut scope.read.take());
    }

    /// Rejects a change to a variable or a layer that does not exist. It is a typo, and the build
    /// would silently ignore it.
    pub fn check(mut self, spec: &Recipe, selection: &Selection) -> Result<(), Diagnostic> {
        let unknown_layer =
            |name: &str| Diagnostic::unknown("layer of this spec", name, &self.layers);
        let is_layer = |name: &str| !name.contains(':');
        let mut changed =
            spec.overrides.keys().chain(spec.without.iter().filter(|name| is_layer(name)));
        if let Some(name) = changed.find(|name| !self.layers.contains(&name.value)) {
            return Err(unknown_layer(name).at(&name.place()));
        }
        if let Some(name) = selection.without.difference(&self.layers).find(|name| is_layer(name)) {
            return Err(unknown_layer(name));
        }

        let scripts: Vec<_> = spec
            .self_and_conditional()
            .flat_map(|keys| keys.build.run.iter().chain(keys.test.iter().map(|test| &test.run)))
            .collect();
        for name in declared(spec) {
            if !self.variables.contains(&name.value)
                && !scripts.iter().any(|run| run.contains(&name.value))
            {
                return Err(Diagnostic::unknown("variable", name, &self.variables)
                    .at(&name.place())
                    .hint("no layer declares it, and the spec does not use it"));
            }
        }
        self.variables.extend(declared(spec).map(|name| name.value.clone()));
        match selection.variables.keys().find(|name| !self.variables.contains(*name)) {
            Some(name) => Err(Diagnostic::unknown("variable", name, &self.variables)
                .hint("`--set` changes a variable that the spec or a layer declares in `vars`")),
            None => Ok(()),
        }
    }
}

fn declared(recipe: &Recipe) -> impl Iterator<Item = &Text> {
    recipe.self_and_conditional().flat_map(|keys| keys.vars.keys())
}
