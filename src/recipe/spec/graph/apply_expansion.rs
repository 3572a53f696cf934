//! Adds to a variant's graph what its [`Expansion`] says.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::TOP_LAYER;
use super::automatic_layers::Catalogue;
use super::expansion::{Expansion, PythonFrom, SourceBuild};
use super::generated_layers::{ENVIRONMENT_LAYER, Generator, PROJECT_LAYER, PYTHON};
use super::graph::Graph;
use super::keys::Recipe;
use super::layer::Layer;
use super::packages::Ecosystem;
use super::python::{Importer, PypiEntry};
use super::source::{Selection, Skeleton, SourceAddress};
use super::variant::Variant;

/// A folder with more than this holds data or checkpoints, which would be hashed for every `make`.
const MAX_CODE_SIZE: u64 = 2_000_000_000;

/// An expansion, beside the variant as it was written.
#[derive(Clone, Copy)]
pub struct Expanding<'a> {
    pub expansion: &'a Expansion,
    pub written: &'a Variant,
    pub catalogue: &'a Catalogue,
}

impl Expanding<'_> {
    pub fn is_added(&self, layer: &str) -> bool {
        self.written.layer(layer).is_none()
    }

    /// Whether the spec's own Debian and conda packages move into a layer beneath it.
    fn has_environment(&self) -> bool {
        let top = self.written.layer(TOP_LAYER).expect("the spec is a layer");
        !top.deb.image.is_empty() || !top.conda.image.is_empty()
    }

    /// The layers with conda's packages that all added layers lie on. One that has wheels may need an added
    /// layer, and so is not among them.
    fn floor(&self) -> Vec<String> {
        let has_wheels =
            |layer: &Layer| !layer.pypi.image.is_empty() || !layer.declared.direct.is_empty();
        let is_floor = |layer: &&Layer| {
            layer.name != TOP_LAYER
                && !layer.conda.image.is_empty()
                && !self.written.select(&layer.needs).chain([*layer]).any(has_wheels)
        };
        let written = self.written.shipped().into_iter().filter(is_floor);
        written.map(|layer| layer.name.clone()).collect()
    }

    /// What the layer `name` needs beyond what it says.
    pub fn needs_of(&self, name: &str) -> Vec<String> {
        let mut needs: Vec<_> =
            self.expansion.needs.get(name).into_iter().flatten().cloned().collect();
        let is_plain_build = |build: &SourceBuild| {
            build.layer == name && !build.has_recipe && build.setup.build_needs.is_empty()
        };
        if name == ENVIRONMENT_LAYER {
            needs.extend(self.floor());
            needs.extend((self.expansion.python.from == PythonFrom::Conda).then(|| PYTHON.into()));
        } else if name == TOP_LAYER {
            needs.extend(self.has_environment().then(|| ENVIRONMENT_LAYER.into()));
        } else if self.is_added(name)
            && name != PYTHON
            && !self.expansion.builds.iter().any(is_plain_build)
        {
            needs.extend(self.floor());
            needs.extend(self.has_environment().then(|| ENVIRONMENT_LAYER.into()));
        }
        needs
    }
}

impl Graph<'_> {
    pub(super) fn generator(&self) -> Generator<'_> {
        Generator { anchor: self.spec.text_at(0..0, String::new()), library: self.library }
    }

    /// A repository or an archive takes the place of the sdist in a package's own recipe.
    pub(super) fn with_named_source(&self, name: &str, mut recipe: Recipe) -> Recipe {
        let Some(Expanding { expansion, catalogue, .. }) = self.expanding else { return recipe };
        let builds = expansion.builds.iter().filter(|build| build.has_recipe && build.is_direct());
        for build in builds.filter(|build| build.layer == name) {
            let known = catalogue
                .recipes_for(&build.name, &build.version)
                .find(|known| known.layer.name == name);
            let source = known.and_then(|known| known.layer.source_of_version(&known.variable?));
            let generator = self.generator();
            let sources = source
                .map(|name| (generator.anchor.with(name.into()), generator.source(&build.source)));
            recipe = recipe
                .under(Recipe { sources: sources.into_iter().collect(), ..Recipe::default() });
        }
        recipe
    }

    /// Turns each direct requirement whose package is known into asks.
    pub(super) fn add_direct_asks(&mut self, layer: &mut Layer) -> Result<()> {
        let Some(Expanding { expansion, .. }) = self.expanding else { return Ok(()) };
        let mut importer =
            Importer { layer, library: self.library, spec: self.spec, files: &mut self.files };
        let mut next = 0;
        while let Some(direct) = importer.layer.declared.direct.get(next).cloned() {
            next += 1;
            let Some(build) = expansion.build_of(&direct.value.origin) else { continue };
            let asks = &mut importer.layer.pypi.image;
            asks.extend(build.setup.matches.iter().map(|name| direct.with(name.clone())));
            if !build.is_described() {
                continue;
            }
            if let Some(name) = direct.value.name.as_ref().filter(|name| **name != build.name) {
                bail!(
                    direct
                        .error(format!(
                            "`{}` holds the package `{}`, and not `{name}`",
                            build.source, build.name
                        ))
                        .hint("correct the name or the address")
                );
            }
            asks.push(direct.with(build.name.clone()));
            if !direct.value.is_read {
                importer.requirements_of(&direct, &build.name, &build.requires)?;
            }
        }
        Ok(())
    }

    /// Call it before the spec's own layer is added.
    pub(super) fn add_environment(&mut self, spec: &Recipe) -> Result<()> {
        if self.expanding.is_some_and(|expanding| expanding.has_environment()) {
            let recipe = Recipe { kernel_files: spec.kernel_files.clone(), ..Recipe::default() };
            self.add_generated(ENVIRONMENT_LAYER, recipe)?;
        }
        Ok(())
    }

    /// Call it after the spec's own layer is added.
    pub(super) fn finish_expansion(&mut self) -> Result<()> {
        let Some(expanding @ Expanding { expansion, catalogue, .. }) = self.expanding else {
            return Ok(());
        };
        let anchor = self.generator().anchor;
        let top = self.layer_mut(TOP_LAYER);
        top.pypi.image.extend(
            expansion
                .constraints
                .iter()
                .map(|limit| anchor.with(PypiEntry::Constraint(limit).to_string())),
        );
        if expanding.has_environment() {
            let deb = std::mem::take(&mut top.deb.image);
            let conda = std::mem::take(&mut top.conda.image);
            self.layer_mut(ENVIRONMENT_LAYER).deb.image.extend(deb);
            self.layer_mut(ENVIRONMENT_LAYER).conda.image.extend(conda);
        }
        for build in expansion.builds.iter().filter(|build| !build.has_recipe) {
            let recipe =
                self.generator().wheel(build, &expansion.python, catalogue, self.target.is_some());
            self.add_generated(&build.layer, recipe)?;
            let script = self.layer_mut(&build.layer).script.as_mut().expect("it was given one");
            match &mut script.sources.get_mut(build.source_name()).expect("it was given one").value
            {
                SourceAddress::Git { has_history, .. } => *has_history = true,
                SourceAddress::Path { selection: Selection { skeleton, .. }, .. }
                    if build.editable =>
                {
                    let is_compiled = !build.setup.build_needs.is_empty();
                    *skeleton = build
                        .is_described()
                        .then(|| Skeleton { reads: build.reads.clone(), is_compiled });
                }
                _ => {}
            }
        }

        let mut tied = BTreeSet::new();
        for layer in self.layers.values_mut().filter(|layer| expanding.is_added(&layer.name)) {
            if expansion.has_own_index {
                layer.indexes.clear();
            }
            tied.extend(layer.indexes.values().flat_map(|index| index.value.packages.clone()));
            let replaced = catalogue
                .layer(&layer.name)
                .into_iter()
                .flat_map(|known| &known.automatic().replaces);
            layer
                .pypi
                .image
                .extend(replaced.map(|name| anchor.with(PypiEntry::Exclude(name).to_string())));
        }
        // A hash is that of the build which the project was locked with.
        let asks = self.layers.values_mut().flat_map(|layer| &mut layer.pypi.image);
        for ask in asks.filter(|ask| tied.contains(&Ecosystem::Pypi.package_in(ask))) {
            ask.value.truncate(ask.find(" --hash").unwrap_or(ask.len()));
        }
        Ok(())
    }

    /// Adds the layer with the project's code and its folders that are installed in place, if it has any.
    pub(super) fn add_project(&mut self) -> Result<()> {
        let own =
            self.layers[TOP_LAYER].declared.own_code.as_ref().map(|code| code.value.path.clone());
        let builds = self.expanding.iter().flat_map(|expanding| &expanding.expansion.builds);
        let installed =
            builds.filter(|build| build.editable).filter_map(|build| build.source.folder());
        let by_place: BTreeMap<_, _> =
            installed.map(|path| (self.generator().place_of(path), path)).collect();
        let folders: Vec<_> =
            own.as_deref().into_iter().chain(by_place.values().copied()).collect();
        if folders.is_empty() {
            return Ok(());
        }
        let mut recipe =
            self.generator().project(&folders, &by_place.keys().cloned().collect::<Vec<_>>());
        if own.is_none() || self.layers[TOP_LAYER].settings.workdir.is_some() {
            recipe.workdir = None;
        }
        self.add_generated(PROJECT_LAYER, recipe)?;
        let top = &self.layers[TOP_LAYER];
        let needs: BTreeSet<_> = top.needs.iter().cloned().chain([TOP_LAYER.into()]).collect();
        let depth = top.depth + 1;
        let project = self.layer_mut(PROJECT_LAYER);
        project.sees.extend(needs.clone());
        project.needs.extend(needs);
        project.depth = depth;
        for source in project.script.iter_mut().flat_map(|script| script.sources.values_mut()) {
            if let SourceAddress::Path { selection, .. } = &mut source.value {
                selection.max_size = Some(MAX_CODE_SIZE);
            }
        }
        Ok(())
    }

    fn add_generated(&mut self, name: &str, recipe: Recipe) -> Result<()> {
        if self.layers.contains_key(name) {
            let problem = format!("imgbuild needs the name `{name}` for a layer of its own making");
            bail!(
                self.generator().anchor.error(problem).hint(format!("rename `layers/{name}.toml`"))
            );
        }
        self.add_with_overrides(name, recipe)
    }

    fn layer_mut(&mut self, name: &str) -> &mut Layer {
        self.layers.get_mut(name).expect("it has been added")
    }
}
