//! Follows a spec's needs to the graph of layers that it has for one target.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::automatic_layers::Catalogue;
use super::expand::Expanding;
use super::generated_layers::{ENVIRONMENT_LAYER, PROJECT_LAYER, PYTHON};
use super::keys::Recipe;
use super::layer::{Layer, plain_name};
use super::packages::Ecosystem;
use super::providers::Providers;
use super::python::gpu_vendor_rules::{GpuRules, Rewriter};
use super::python::{Importer, PypiEntry, python_for};
use super::spanned::{File, Text};
use super::variables::{Scope, Usage};
use super::variant::{Library, Variant};
use super::{Selection, Spec, TOP_LAYER};
use crate::base::target::Target;

pub(super) fn evaluate(
    spec: &Spec,
    target: Option<&Target>,
    selection: &Selection,
    library: &dyn Library,
    expanding: Option<Expanding<'_>>,
) -> Result<Variant> {
    let mut recipe = spec.for_target(target)?;
    let mut scope = Scope::default();
    scope.values = defaults(&recipe).chain(selection.variables.clone()).collect();
    let base = scope.expand(recipe.base.as_ref().expect("a spec has a base"))?;
    let base_image = base.contains(':').then(|| base.clone());
    let mut variables = BTreeMap::new();
    if base_image.is_none() && recipe.environment.is_none() {
        variables.extend(add_python_of_project(&mut recipe, &scope, library)?);
    }
    let mut usage = Usage::default();
    usage.note_read(&scope);
    variables.extend(scope.values);
    let without =
        recipe.without.iter().map(|entry| entry.value.clone()).chain(selection.without.clone());
    let without = without
        .chain(expanding.iter().flat_map(|expanding| expanding.expansion.without.clone()))
        .collect();

    let (layers, declared, path) = Default::default();
    let mut graph = Graph {
        target,
        variables,
        overrides: std::mem::take(&mut recipe.overrides),
        providers: Providers::new(&recipe, &without, library, target),
        without,
        library,
        spec: &spec.files[0],
        expanding,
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
    graph.add_environment(&recipe)?;
    let scope = graph.add(TOP_LAYER, &recipe)?;
    let (gpu_rules, departures) = graph.fit_packages()?;
    graph.finish_expansion()?;
    graph.note_automatic_without()?;
    graph.add_project()?;
    let description = scope.expand_option(recipe.description.as_ref())?.map(|text| text.value);
    let site =
        scope.expand_option(recipe.site.as_ref())?.map(|it| library.site(&it)).transpose()?;
    graph.files.extend(site.as_ref().and_then(|site| site.file.clone()));
    graph.usage.note_read(&scope);

    let mut layers: Vec<_> = graph.layers.into_values().collect();
    let is_on_top = |layer: &Layer| layer.name == PROJECT_LAYER && layer.needs.contains(TOP_LAYER);
    layers.sort_by_key(|layer| (is_on_top(layer), layer.name == TOP_LAYER, layer.depth));
    Ok(Variant {
        target: target.cloned(),
        description,
        site,
        base_image,
        base_layers,
        layers,
        files: graph.files,
        without: graph.without,
        gpu_rules,
        departures,
        expansion: expanding.map(|expanding| expanding.expansion.clone()).unwrap_or_default(),
        usage: graph.usage,
    })
}

/// Makes a spec with a `project` need Python. Returns that layer's variable, if the project sets it.
fn add_python_of_project(
    spec: &mut Recipe,
    scope: &Scope,
    library: &dyn Library,
) -> Result<Option<(String, String)>> {
    let Some(project) = scope.expand_option(spec.project.as_ref())? else { return Ok(None) };
    let name = project.with(PYTHON.to_owned());
    let layer = library.layer(PYTHON)?.as_ref().map(Recipe::parse_layer).transpose()?;
    let default = layer.and_then(|mut layer| layer.vars.remove(&name)).map(|version| version.value);
    let version =
        python_for(library, &project.locate(&project.value), &default.unwrap_or_default())?;
    if version.as_ref().is_some_and(|version| version.ends_with('t')) {
        let keys = spec.overrides.entry(name.clone()).or_default();
        keys.conda.push(project.with("python-freethreading".into()));
    }
    spec.needs.push(name);
    Ok(version.map(|version| (PYTHON.into(), version.trim_end_matches('t').into())))
}

fn defaults(recipe: &Recipe) -> impl Iterator<Item = (String, String)> {
    recipe.vars.iter().map(|(name, value)| (name.value.clone(), value.value.clone()))
}

pub(super) struct Graph<'a> {
    pub target: Option<&'a Target>,
    /// The spec's, and those of `--set`.
    variables: BTreeMap<String, String>,
    overrides: BTreeMap<Text, Recipe>,
    without: BTreeSet<String>,
    providers: Providers<'a>,
    pub library: &'a dyn Library,
    /// The spec's own file.
    pub spec: &'a File,
    pub expanding: Option<Expanding<'a>>,
    usage: Usage,
    has_base_image: bool,
    /// Once set, every layer needs it.
    base: Option<Text>,
    pub layers: BTreeMap<String, Layer>,
    /// Each layer's own variables.
    declared: BTreeMap<String, BTreeMap<String, String>>,
    /// The layers being visited, outermost first.
    path: Vec<String>,
    pub files: Vec<File>,
}

impl Graph<'_> {
    /// The name of the layer that `reference` means, unless that is left out.
    fn visit(&mut self, reference: &Text) -> Result<Option<String>> {
        if plain_name(reference)? == TOP_LAYER {
            bail!(reference.error("`spec` names a spec's own layer").hint("rename this layer"));
        }
        if self.expanding.is_some()
            && reference.value == ENVIRONMENT_LAYER
            && self.layers.contains_key(ENVIRONMENT_LAYER)
        {
            return Ok(Some(reference.value.clone()));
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

        let recipe = self.with_named_source(&name, written.for_target(self.target)?);
        self.add_with_overrides(&name, recipe)?;
        Ok(Some(name))
    }

    pub fn add_with_overrides(&mut self, name: &str, mut recipe: Recipe) -> Result<()> {
        self.usage.note_layer(name, &recipe);
        if let Some(keys) = self.overrides.get(&self.spec.text_at(0..0, name.into())) {
            self.usage.note_layer(name, keys);
            recipe = recipe.under(keys.for_target(self.target)?);
        }
        self.path.push(name.into());
        let scope = self.add(name, &recipe)?;
        self.usage.note_read(&scope);
        self.path.pop();
        Ok(())
    }

    /// Makes every layer's packages the target's, less those that the spec leaves out. Returns the rules,
    /// and what they changed.
    fn fit_packages(&mut self) -> Result<(GpuRules, Vec<String>)> {
        let has_packages = |layer: &Layer| {
            !layer.pypi.image.is_empty()
                || !layer.conda.image.is_empty()
                || !layer.declared.direct.is_empty()
        };
        if !self.layers.values().any(has_packages) {
            return Ok(Default::default());
        }
        let (rules, files) = match self.expanding {
            Some(expanding) => expanding.catalogue.gpu_rules(),
            None => Catalogue::read(self.library, self.target)?.gpu_rules(),
        };
        self.files.extend(files);
        let anchor = self.spec.text_at(0..0, String::new());
        let mut without = Vec::new();
        for (kind, name) in self.without.iter().filter_map(|entry| entry.split_once(':')) {
            let Some(ecosystem) = [Ecosystem::Conda, Ecosystem::Pypi]
                .into_iter()
                .find(|ecosystem| ecosystem.name() == kind)
            else {
                bail!(
                    self.spec
                        .find(&format!("{kind}:{name}"))
                        .error(format!("`{kind}:{name}` cannot be left out"))
                        .hint("write `pypi:NAME`, `conda:NAME` or a layer's name")
                );
            };
            without.push(format!("{kind}:{}", ecosystem.package_in(name)));
        }
        let mut departures = Vec::new();
        let mut rewriter =
            Rewriter { rules: &rules, without: &without, departures: &mut departures };
        for layer in self.layers.values_mut() {
            rewriter.rewrite(layer);
        }
        let excluded = without.iter().filter_map(|key| key.strip_prefix("pypi:"));
        let top = self.layers.get_mut(TOP_LAYER).expect("the spec is a layer");
        top.pypi
            .image
            .extend(excluded.map(|name| anchor.with(PypiEntry::Exclude(name).to_string())));
        Ok((rules, departures))
    }

    /// `without` may name a layer that solving would have added, and that no other layer needs.
    fn note_automatic_without(&mut self) -> Result<()> {
        if self
            .layers
            .values()
            .any(|layer| !layer.pypi.image.is_empty() || !layer.declared.direct.is_empty())
        {
            for name in self.without.iter().filter(|name| !name.contains([':', '/'])) {
                if self.library.layer(name)?.is_some() {
                    self.usage.note_layer(name, &Recipe::default());
                }
            }
        }
        Ok(())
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
        let added = self.expanding.filter(|expanding| expanding.is_added(name));
        let followed = added.into_iter().flat_map(|expanding| expanding.expansion.vars.clone());
        scope.values = defaults(recipe).chain(followed).chain(self.variables.clone()).collect();
        let direct = self.base.clone().into_iter().chain(scope.expand_all(&recipe.needs)?);
        let more = self.expanding.map(|expanding| expanding.needs_of(name)).unwrap_or_default();
        let more: Vec<_> = more.into_iter().map(|name| self.spec.text_at(0..0, name)).collect();
        let needs = self.visit_all(direct.chain(more))?;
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
        Importer {
            layer: &mut layer,
            library: self.library,
            spec: self.spec,
            files: &mut self.files,
        }
        .import(recipe, &scope)?;
        self.add_direct_asks(&mut layer)?;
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
