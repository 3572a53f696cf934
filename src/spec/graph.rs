//! Follows a spec's needs to the graph of layers that it has for one target.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::imports::Importer;
use super::layer::{Layer, plain_name};
use super::providers::Providers;
use super::recipe::Recipe;
use super::text::{File, Text};
use super::variables::{Scope, Usage};
use super::variant::{Library, Variant};
use super::{Selection, Spec, TOP_LAYER};
use crate::target::Target;

pub(super) fn evaluate(
    spec: &Spec,
    target: Option<&Target>,
    selection: &Selection,
    library: &dyn Library,
    usage: &mut Usage,
) -> Result<Variant> {
    let mut recipe = spec.for_target(target)?;
    let mut scope = Scope::default();
    scope.values = defaults(&recipe).chain(selection.variables.clone()).collect();
    let base = scope.expand(recipe.base.as_ref().expect("a spec has a base"))?;
    usage.note_read(&scope);
    let base_image = base.contains(':').then(|| base.clone());
    let without =
        recipe.without.iter().map(|it| it.value.clone()).chain(selection.without.clone()).collect();

    let (layers, declared, path) = Default::default();
    let mut graph = Graph {
        target,
        variables: scope.values,
        overrides: std::mem::take(&mut recipe.overrides),
        providers: Providers::new(&recipe, &without, library, target),
        without,
        library,
        usage,
        has_base_image: base_image.is_some(),
        base: None,
        layers,
        declared,
        path,
        files: spec.files.clone(),
    };
    let mut base_layers = BTreeSet::new();
    if base_image.is_none() {
        base_layers = graph.visit_all([base.clone()])?;
        graph.base = Some(base);
    }
    recipe.needs.append(&mut recipe.layers);
    let scope = graph.add(TOP_LAYER, &recipe)?;
    let description = scope.expand_option(recipe.description.as_ref())?.map(|text| text.value);
    let site =
        scope.expand_option(recipe.site.as_ref())?.map(|it| library.site(&it)).transpose()?;
    graph.files.extend(site.as_ref().and_then(|site| site.file.clone()));
    graph.usage.note_read(&scope);

    let mut layers: Vec<_> = graph.layers.into_values().collect();
    layers.sort_by_key(|layer| layer.depth);
    Ok(Variant {
        target: target.cloned(),
        description,
        site,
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
    /// The spec's, and those of `--set`.
    variables: BTreeMap<String, String>,
    overrides: BTreeMap<Text, Recipe>,
    without: BTreeSet<String>,
    providers: Providers<'a>,
    library: &'a dyn Library,
    usage: &'a mut Usage,
    has_base_image: bool,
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
    /// The name of the layer that `reference` means, unless that is left out.
    fn visit(&mut self, reference: &Text) -> Result<Option<String>> {
        if plain_name(reference)? == TOP_LAYER {
            bail!(reference.error("`spec` names a spec's own layer").hint("rename this layer"));
        }
        let name = self.providers.resolve(reference, &self.path)?;
        if let Some(start) = self.path.iter().position(|visiting| *visiting == name) {
            let cycle = [&self.path[start..], &[name]].concat().join(" -> ");
            bail!(
                reference
                    .error(format!("layers need each other: {cycle}"))
                    .hint("move what they share into a layer that both need")
            );
        } else if self.layers.contains_key(&name) {
            return Ok(Some(name));
        }
        let Some(file) = self.library.layer(&name)? else {
            bail!("the layer `{name}` has vanished")
        };
        let written = Recipe::parse_layer(&file)?;
        self.files.push(file);
        self.usage.note_layer(&name, &written);
        if self.without.contains(&name) {
            return self.leave_out(&name, reference).map(|()| None);
        }

        let mut recipe = written.for_target(self.target)?;
        if let Some(keys) = self.overrides.get(&reference.with(name.clone())) {
            self.usage.note_layer(&name, keys);
            recipe = recipe.under(keys.for_target(self.target)?);
        }
        self.path.push(name.clone());
        let scope = self.add(&name, &recipe)?;
        self.usage.note_read(&scope);
        self.path.pop();
        Ok(Some(name))
    }

    /// A base image can stand in for a layer that others need. Nothing else can.
    fn leave_out(&self, name: &str, reference: &Text) -> Result<()> {
        match self.path.last() {
            Some(needer) if !self.has_base_image => bail!(
                reference
                    .error(format!("`{name}` cannot be left out, because `{needer}` needs it"))
                    .hint(format!("leave `{needer}` out too, or add a layer that says `provides = [\"{name}\"]`"))
            ),
            _ => Ok(()),
        }
    }

    fn add(&mut self, name: &str, recipe: &Recipe) -> Result<Scope> {
        let mut scope = Scope::default();
        scope.values = defaults(recipe).chain(self.variables.clone()).collect();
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
        let mut layer =
            Layer { needs, sees, depth, ..Layer::evaluate(name, recipe, &scope, self.target)? };
        Importer { layer: &mut layer, library: self.library, files: &mut self.files }
            .import(recipe, &scope)?;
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
            if let Some(name) = self.visit(&reference)? {
                names.extend(self.layers[&name].needs.iter().cloned().chain([name]));
            }
        }
        Ok(names)
    }
}
