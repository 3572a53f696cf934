//! Resolves a name in `needs` to a layer, following the `provides` key of other layers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::keys::Recipe;
use super::spanned::Text;
use super::variant::RecipeFinder;
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::target::Target;

pub struct Providers<'a> {
    finder: &'a dyn RecipeFinder,
    target: Option<&'a Target>,
    /// For each name, its providers among the layers that the spec names or that those need.
    chosen: BTreeMap<String, BTreeSet<String>>,
}

impl<'a> Providers<'a> {
    pub fn new(
        spec: &Recipe,
        without: &BTreeSet<String>,
        finder: &'a dyn RecipeFinder,
        target: Option<&'a Target>,
    ) -> Self {
        let mut providers = Self { finder, target, chosen: BTreeMap::new() };
        let named =
            spec.base.iter().chain(&spec.layers).chain(&spec.needs).chain(&spec.build_needs);
        let mut pending: Vec<_> = named.cloned().collect();
        let mut seen = without.clone();
        while let Some(name) = pending.pop().map(|text| text.value) {
            if let Some(recipe) = providers.read(&name)
                && seen.insert(name.clone())
            {
                for provided in recipe.provides {
                    providers.chosen.entry(provided.value).or_default().insert(name.clone());
                }
                pending.extend(recipe.needs);
            }
        }
        providers
    }

    /// A layer that cannot be read provides nothing. Its error is reported when a layer needs it.
    fn read(&self, name: &str) -> Option<Recipe> {
        if name.contains(['/', ':']) {
            return None;
        }
        let file = self.finder.layer(name).ok()??;
        Recipe::parse_layer(&file).and_then(|recipe| recipe.for_target(self.target)).ok()
    }

    /// Picks the provider that the spec chose, or else the layer of that name, or else the only
    /// provider. A layer that is being visited is not a candidate, so that it can build on the
    /// layer that it replaces.
    pub fn resolve(&self, reference: &Text, visiting: &[String]) -> Result<String> {
        let name = &reference.value;
        let chosen = self.chosen.get(name).into_iter().flatten();
        let mut candidates: Vec<_> =
            chosen.filter(|layer| !visiting.contains(layer)).cloned().collect();
        let is_chosen = !candidates.is_empty();
        if !is_chosen {
            if self.finder.layer(name)?.is_some() {
                return Ok(name.clone());
            }
            let provides = |layer: &String| {
                self.read(layer).is_some_and(|recipe| recipe.provides.contains(reference))
            };
            candidates = self.finder.layer_names()?.into_iter().filter(provides).collect();
        }
        match &candidates[..] {
            [only] => Ok(only.clone()),
            [] => {
                let error = Diagnostic::unknown("layer", name, self.finder.layer_names()?);
                bail!(error.at(&reference.place()))
            }
            several => {
                let message = format!("{} all provide `{name}`", quoted_list(several));
                let hint = if is_chosen {
                    "keep one of them in the spec"
                } else {
                    "choose one in the spec: in `layers`, or in `build_needs` if it is not to be shipped"
                };
                bail!(reference.error(message).hint(hint))
            }
        }
    }
}
