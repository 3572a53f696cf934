//! Which layers are added for the packages that were chosen, and with which variables.

use std::collections::BTreeSet;

use pep440_rs::Version;

use super::Expander;
use crate::base::event::Event;
use crate::packages::pypi::metadata::public_version;
use crate::recipe::spec::{
    BuildSetup, Expansion, KnownLayer, PYTHON, PackageRecipe, PythonFrom, Release, SourceBuild,
    TOP_LAYER, Variant,
};

impl Expander<'_, '_> {
    fn unwritten(&self) -> impl Iterator<Item = &KnownLayer> {
        self.catalogue.layers().filter(|layer| self.written.layer(&layer.name).is_none())
    }

    /// Whether the image has what makes `layer` needless.
    fn is_needless(&self, layer: &KnownLayer) -> bool {
        layer.automatic().unless.iter().any(|key| self.contents.versions.contains_key(key))
    }

    /// The layers that a GPU variant gets for the packages that it installs, each with such a package.
    pub(super) fn brought_layers(&self) -> impl Iterator<Item = (&KnownLayer, &String)> {
        let layers = self.unwritten().filter(|layer| {
            self.written.target.is_some() && !self.written.without.contains(&layer.name)
        });
        let pairs =
            layers.flat_map(|layer| layer.automatic().with.iter().map(move |key| (layer, key)));
        pairs.filter(|(_, key)| self.contents.installers.contains_key(*key))
    }

    /// The layer that knows how to build this version of a package.
    pub(super) fn recipe_for(&self, name: &str, version: &str) -> Option<PackageRecipe<'_>> {
        self.catalogue.recipes_for(name, public_version(version)).find(
            |PackageRecipe { layer, .. }| {
                self.written.layer(&layer.name).is_none()
                    && !self.written.without.contains(&layer.name)
                    && (self.written.target.is_some() || !layer.is_per_gpu())
                    && !self.is_needless(layer)
            },
        )
    }

    /// Enough of an expansion for a solver to see the packages of `direct`, with nothing that builds them.
    pub(super) fn sketch(&self, direct: &[SourceBuild], constraints: &[String]) -> Expansion {
        let bare = |build: &SourceBuild| SourceBuild {
            setup: BuildSetup { matches: build.setup.matches.clone(), ..BuildSetup::default() },
            backend_requires: Vec::new(),
            ..build.clone()
        };
        let mut expansion = self.assemble(&direct.iter().map(bare).collect::<Vec<_>>());
        expansion.needs.clear();
        expansion.constraints = constraints.into();
        expansion
    }

    pub(super) fn assemble(&self, builds: &[SourceBuild]) -> Expansion {
        let python = self.contents.python.clone().unwrap_or_default();
        let mut expansion = Expansion {
            request: self.request.clone(),
            python,
            builds: builds.into(),
            ..Expansion::default()
        };
        let mut need = |key: &str, layer: &str| {
            let installers = self.contents.installers.get(key).into_iter().flatten();
            let is_asker =
                |name: &&String| key.starts_with("pypi:") && self.written.layer(name).is_some();
            let mut askers: BTreeSet<_> = installers.filter(is_asker).map(String::as_str).collect();
            askers.extend(askers.is_empty().then_some(TOP_LAYER));
            for asker in askers {
                expansion.needs.entry(asker.into()).or_default().insert(layer.into());
            }
        };
        for (layer, key) in self.brought_layers() {
            need(key, &layer.name);
        }
        for build in builds.iter().filter(|build| build.has_recipe) {
            need(&format!("pypi:{}", build.name), &build.layer);
        }
        expansion.has_own_index =
            self.brought_layers().any(|(_, key)| self.contents.from_own_index.contains(key));
        if builds.is_empty() && expansion.needs.is_empty() {
            return expansion;
        }

        for layer in self.unwritten() {
            let automatic = layer.automatic();
            let is_python = layer.name == PYTHON && expansion.python.from == PythonFrom::Base;
            if self.written.base_image.is_some() && (is_python || self.is_needless(layer)) {
                expansion.without.insert(layer.name.clone());
            }
            for (key, other) in &automatic.needs_beside {
                if self.contents.versions.contains_key(key) {
                    expansion.needs.entry(layer.name.clone()).or_default().insert(other.clone());
                }
            }
            for (variable, keys) in &automatic.follows {
                let version = keys.iter().find_map(|key| self.contents.versions.get(key));
                let value = version.map(|version| {
                    as_precise_as(version, layer.default_of(variable).unwrap_or_default())
                });
                expansion.vars.extend(value.map(|value| (variable.clone(), value)));
            }
            expansion.vars.extend(
                self.release_of(layer).into_iter().flat_map(|release| release.vars.clone()),
            );
        }
        expansion
            .vars
            .extend(self.brought_layers().flat_map(|(layer, _)| layer.automatic().vars.clone()));
        for build in builds.iter().filter(|build| build.has_recipe) {
            let variable =
                self.recipe_for(&build.name, &build.version).and_then(|recipe| recipe.variable);
            expansion.vars.extend(variable.map(|variable| (variable, build.version.clone())));
        }
        expansion
    }

    /// Drops from the expansion what is for layers that the variant did not come to have.
    pub(super) fn keep_used_variables(&self, variant: &mut Variant) {
        let added: Vec<_> =
            self.unwritten().filter(|layer| variant.layer(&layer.name).is_some()).collect();
        variant
            .expansion
            .vars
            .retain(|name, _| added.iter().any(|layer| layer.default_of(name).is_some()));
        let layers: BTreeSet<_> = variant.layers.iter().map(|layer| layer.name.clone()).collect();
        variant.expansion.needs.retain(|name, _| layers.contains(name));
    }

    /// The range that the image's version of the layer's package is in, or else the newest.
    fn release_of<'l>(&self, layer: &'l KnownLayer) -> Option<&'l Release> {
        let automatic = layer.automatic();
        let version = self.contents.versions.get(automatic.with.first()?)?;
        automatic
            .releases
            .iter()
            .find(|release| is_below(version, &release.below))
            .or(automatic.releases.last())
    }

    /// A constraint that keeps the framework among the releases that run here, if the chosen one does not.
    pub(super) fn limit(&self) -> Option<String> {
        let newest = self.written.newest_runtime();
        let runs = |release: &&Release| {
            newest.as_ref().is_none_or(|newest| {
                release.runtime.parse::<Version>().is_ok_and(|runtime| runtime <= *newest)
            })
        };
        self.brought_layers()
            .filter(|(_, key)| !self.contents.from_own_index.contains(*key))
            .find_map(|(layer, key)| {
                let below = &layer.automatic().releases.iter().rfind(runs)?.below;
                let name = key.strip_prefix("pypi:")?;
                (!is_below(&self.contents.versions[key], below)).then(|| format!("{name}<{below}"))
            })
    }

    pub(super) fn warn_of_driver(&self) {
        let (Some(limit), Some(target)) = (self.limit(), &self.written.target) else { return };
        let warning = format!(
            "only `{limit}` is known to run on {target} and its driver, and the project needs a newer one"
        );
        self.locker.context.observer.notify(Event::Warning(&warning));
    }
}

fn is_below(version: &str, limit: &str) -> bool {
    let release = |text: &str| Some(Version::new(text.parse::<Version>().ok()?.release()));
    release(version) < release(limit)
}

/// A variable whose default is `12.6` takes two parts of a version, and one with more takes all.
fn as_precise_as(version: &str, default: &str) -> String {
    let parts = match default.split('.').count() {
        count @ (1 | 2) => count,
        _ => usize::MAX,
    };
    public_version(version).split('.').take(parts).collect::<Vec<_>>().join(".")
}
