//! Follows a spec's needs to the graph of layers that it has for one target.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::layer::{Layer, plain_name};
use super::recipe::Recipe;
use super::text::{File, Text};
use super::variables::{Scope, Usage};
use super::{Spec, TOP_LAYER};
use crate::diagnostic::Diagnostic;
use crate::target::Target;

/// Where layers are found.
pub trait Library {
    fn layer(&self, name: &str) -> Result<Option<File>>;
    fn layer_names(&self) -> Result<Vec<String>>;
}

/// A spec for one target.
#[derive(Debug)]
pub struct Variant {
    pub target: Option<Target>,
    pub description: Option<String>,
    /// The reference of the base, if that is an image.
    pub base_image: Option<Text>,
    /// The base, if that is a layer, and what it needs.
    pub base_layers: BTreeSet<String>,
    /// By depth and then name, so each follows all that it sees. The spec's own is last.
    pub layers: Vec<Layer>,
    /// The spec and the layers, as they were written.
    pub files: Vec<File>,
}

impl Variant {
    /// The layers that are in the image, lowest first.
    pub fn shipped(&self) -> Vec<&Layer> {
        let top = self.layers.last().expect("the spec is a layer");
        self.select(&top.needs).chain([top]).collect()
    }

    /// The layers with these names, lowest first.
    pub fn select(&self, names: &BTreeSet<String>) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(|layer| names.contains(&layer.name))
    }
}

pub(super) fn evaluate(
    spec: &Spec,
    target: Option<&Target>,
    overrides: &BTreeMap<String, String>,
    library: &dyn Library,
    usage: &mut Usage,
) -> Result<Variant> {
    let mut recipe = spec.recipe.for_target(target)?;
    let mut scope = Scope::default();
    scope.values = defaults(&recipe).chain(overrides.clone()).collect();
    let base = scope.expand(recipe.base.as_ref().expect("a spec has a base"))?;
    usage.note_read(&scope);

    let (layers, declared, path) = Default::default();
    let overrides = scope.values;
    let mut graph = Graph {
        target,
        overrides,
        library,
        usage,
        base: None,
        layers,
        declared,
        path,
        files: vec![spec.file.clone()],
    };
    let base_image = base.contains(':').then(|| base.clone());
    let mut base_layers = BTreeSet::new();
    if base_image.is_none() {
        graph.visit(&base)?;
        base_layers = graph.with_needs(&base).collect();
        graph.base = Some(base);
    }
    recipe.needs.append(&mut recipe.layers);
    let scope = graph.add(TOP_LAYER, &recipe)?;
    let description = scope.expand_option(recipe.description.as_ref())?.map(|text| text.value);
    graph.usage.note_read(&scope);

    let mut layers: Vec<_> = graph.layers.into_values().collect();
    layers.sort_by_key(|layer| layer.depth);
    Ok(Variant {
        target: target.cloned(),
        description,
        base_image,
        base_layers,
        layers,
        files: graph.files,
    })
}

fn defaults(recipe: &Recipe) -> impl Iterator<Item = (String, String)> {
    recipe.vars.iter().map(|(name, value)| (name.value.clone(), value.value.clone()))
}

struct Graph<'a> {
    target: Option<&'a Target>,
    overrides: BTreeMap<String, String>,
    library: &'a dyn Library,
    usage: &'a mut Usage,
    /// Once set, every layer needs it.
    base: Option<Text>,
    layers: BTreeMap<String, Layer>,
    /// Each layer's own variables.
    declared: BTreeMap<String, BTreeMap<String, String>>,
    /// The layers being visited, outermost first.
    path: Vec<String>,
    files: Vec<File>,
}

impl Graph<'_> {
    fn visit(&mut self, reference: &Text) -> Result<()> {
        let name = plain_name(reference)?;
        if let Some(start) = self.path.iter().position(|visiting| *visiting == name) {
            let cycle = [&self.path[start..], &[name]].concat().join(" -> ");
            bail!(
                reference
                    .error(format!("layers need each other: {cycle}"))
                    .hint("move what they share into a layer that both need")
            );
        }
        if name == TOP_LAYER {
            bail!(reference.error("`spec` names a spec's own layer").hint("rename this layer"));
        }
        if self.layers.contains_key(&name) {
            return Ok(());
        }
        let Some(file) = self.library.layer(&name)? else {
            let known = self.library.layer_names()?;
            bail!(Diagnostic::unknown("layer", &name, known).at(&reference.place()));
        };
        let recipe = Recipe::parse_layer(&file)?;
        self.files.push(file);
        self.usage.note_declared(&recipe);
        self.path.push(name.clone());
        let scope = self.add(&name, &recipe.for_target(self.target)?)?;
        self.usage.note_read(&scope);
        self.path.pop();
        Ok(())
    }

    fn add(&mut self, name: &str, recipe: &Recipe) -> Result<Scope> {
        let mut scope = Scope::default();
        scope.values = defaults(recipe).chain(self.overrides.clone()).collect();
        let direct = self.base.clone().into_iter().chain(scope.expand_all(&recipe.needs)?);
        let needs = self.visit_all(direct)?;
        let sees = &needs | &self.visit_all(scope.expand_all(&recipe.build_needs)?)?;

        self.declared.insert(name.into(), defaults(recipe).collect());
        let mut beneath: Vec<_> = sees.iter().map(|name| &self.layers[name]).collect();
        beneath.sort_by_key(|layer| std::cmp::Reverse(layer.depth));
        for (name, value) in beneath.iter().flat_map(|layer| &self.declared[&layer.name]) {
            scope.values.entry(name.clone()).or_insert_with(|| value.clone());
        }
        let depth = beneath.first().map_or(0, |highest| highest.depth + 1);
        let layer =
            Layer { needs, sees, depth, ..Layer::evaluate(name, recipe, &scope, self.target)? };
        self.layers.insert(name.into(), layer);
        Ok(scope)
    }

    /// Visits layers, and returns their names with those of all that they need.
    fn visit_all(
        &mut self,
        references: impl IntoIterator<Item = Text>,
    ) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for reference in references {
            self.visit(&reference)?;
            names.extend(self.with_needs(&reference));
        }
        Ok(names)
    }

    fn with_needs(&self, name: &str) -> impl Iterator<Item = String> {
        self.layers[name].needs.iter().cloned().chain([name.to_owned()])
    }
}
