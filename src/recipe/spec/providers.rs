//! Which layer a name in `needs` means, when layers say that they `provide` it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::keys::Recipe;
use super::spanned::Text;
use super::variant::Library;
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::target::Target;

pub struct Providers<'a> {
    library: &'a dyn Library,
    target: Option<&'a Target>,
    /// For each name, the layers that provide it among those that the spec names or they need.
    chosen: BTreeMap<String, BTreeSet<String>>,
}

impl<'a> Providers<'a> {
    pub fn new(
        spec: &Recipe,
        without: &BTreeSet<String>,
        library: &'a dyn Library,
        target: Option<&'a Target>,
    ) -> Self {
        let mut providers = Self { library, target, chosen: BTreeMap::new() };
        let named =
            spec.base.iter().chain(&spec.layers).chain(&spec.needs).chain(&spec.build_needs);
        let mut pending = Vec::from_iter(named.cloned());
        let mut seen = without.clone();
        while let Some(name) = pending.pop().map(|text| text.value) {
            if let Some(recipe) = providers.read(&name).filter(|_| seen.insert(name.clone())) {
                for provided in recipe.provides {
                    providers.chosen.entry(provided.value).or_default().insert(name.clone());
                }
                pending.extend(recipe.needs);
            }
        }
        providers
    }

    /// A layer that cannot be read provides nothing. Whoever needs it is told why.
    fn read(&self, name: &str) -> Option<Recipe> {
        let file = self.library.layer(name).ok().filter(|_| !name.contains(['/', ':']))??;
        Recipe::parse_layer(&file).and_then(|recipe| recipe.for_target(self.target)).ok()
    }

    /// The spec's choice, or else the layer of that name, or else the only one that provides it.
    /// A layer that is being visited is no candidate, so that it can build on what it replaces.
    pub fn resolve(&self, reference: &Text, visiting: &[String]) -> Result<String> {
        let name = &reference.value;
        let chosen = self.chosen.get(name).into_iter().flatten();
        let mut candidates: Vec<_> = chosen.filter(|it| !visiting.contains(it)).cloned().collect();
        let is_chosen = !candidates.is_empty();
        if !is_chosen && self.library.layer(name)?.is_some() {
            return Ok(name.clone());
        } else if !is_chosen {
            let provides =
                |layer: &String| self.read(layer).is_some_and(|it| it.provides.contains(reference));
            candidates = self.library.layer_names()?.into_iter().filter(provides).collect();
        }
        match &candidates[..] {
            [only] => Ok(only.clone()),
            [] => bail!(Diagnostic::unknown("layer", name, self.library.layer_names()?).at(&reference.place())),
            several => bail!(reference.error(format!("{} all provide `{name}`", quoted_list(several))).hint(if is_chosen {
                "keep one of them in the spec"
            } else {
                "choose one in the spec: in `layers`, or in `build_needs` if it is not to be shipped"
            })),
        }
    }
}
