//! `{{name}}`: plain substitution, and the check that every variable set is one that is read.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::recipe::Recipe;
use super::text::Text;
use crate::diagnostic::Diagnostic;

/// The variables that one layer can read.
#[derive(Default)]
pub struct Scope {
    pub values: BTreeMap<String, String>,
    read: RefCell<BTreeSet<String>>,
}

impl Scope {
    /// A value is inserted as it is, and not searched for more variables.
    pub fn expand(&self, text: &Text) -> Result<Text, Diagnostic> {
        let (mut expanded, mut rest) = (String::new(), &text[..]);
        while let Some((before, after)) = rest.split_once("{{") {
            let Some((name, after)) = after.split_once("}}") else {
                return Err(text.error("`{{` is never closed").hint("write `{{name}}`"));
            };
            let name = name.trim();
            let Some(value) = self.values.get(name) else {
                return Err(Diagnostic::unknown("variable", name, self.values.keys())
                    .at(&text.place())
                    .hint(
                        "a variable is declared in `vars`, here or in a layer that this one needs",
                    ));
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

/// The variables that some layer declares or reads, over all variants.
#[derive(Default)]
pub struct Usage(BTreeSet<String>);

impl Usage {
    pub fn note_declared(&mut self, layer: &Recipe) {
        self.0.extend(declared(layer).map(|name| name.value.clone()));
    }

    pub fn note_read(&mut self, scope: &Scope) {
        self.0.append(&mut scope.read.take());
    }

    /// Refuses a variable that the spec or `--set` gives a value and nothing reads: it is a typo,
    /// and the build would quietly use the default.
    pub fn check(
        mut self,
        spec: &Recipe,
        overrides: &BTreeMap<String, String>,
    ) -> Result<(), Diagnostic> {
        let scripts: Vec<_> = (spec.and_conditional())
            .flat_map(|keys| keys.build.run.iter().chain(keys.test.iter().map(|test| &test.run)))
            .collect();
        for name in declared(spec) {
            if !self.0.contains(&name.value) && !scripts.iter().any(|run| run.contains(&name.value))
            {
                return Err(Diagnostic::unknown("variable", name, &self.0)
                    .at(&name.place())
                    .hint("no layer declares it, and the spec does not use it"));
            }
        }
        self.note_declared(spec);
        match overrides.keys().find(|name| !self.0.contains(*name)) {
            Some(name) => Err(Diagnostic::unknown("variable", name, &self.0)
                .hint("`--set` changes a variable that the spec or a layer declares in `vars`")),
            None => Ok(()),
        }
    }
}

fn declared(recipe: &Recipe) -> impl Iterator<Item = &Text> {
    recipe.and_conditional().flat_map(|keys| keys.vars.keys())
}
