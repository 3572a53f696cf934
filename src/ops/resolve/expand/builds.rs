//! How each chosen package is built: by a layer's recipe, by its own backend, or not at all.

use anyhow::Result;

use super::Expander;
use crate::ops::resolve::solver_errors::asks;
use crate::packages::pypi::metadata::{Metadata, public_version};
use crate::recipe::lock::{BUILT, PYPI, Package};
use crate::recipe::spec::python::PypiEntry;
use crate::recipe::spec::{BuildSetup, Ecosystem, SourceBuild, Variant};

impl Expander<'_, '_> {
    pub(super) fn note_python(&mut self, variant: &Variant) -> Result<()> {
        let start = self.locker.found.spec.start();
        let has_system = !self.contents.installers.is_empty();
        match self.contents.python {
            None if has_system => self.note_installed(variant, &self.locker.last.clone(), &start),
            _ => self.python(&start).map(drop),
        }
    }

    /// Learns the requirements of an sdist for the solver. A script that imports the framework is not run yet,
    /// since it would be the wrong one: what the sdist's maker recorded serves.
    pub(super) fn read_sdist(
        &mut self,
        name: &str,
        version: &str,
        variant: &Variant,
    ) -> Result<()> {
        let (build, recorded) = self.inspect_sdist(name, version, variant)?;
        let is_costly = !build.setup.matches.is_empty() || self.recipe_for(name, version).is_some();
        let build = match recorded {
            Some(Metadata { requires, .. }) if is_costly && !build.is_described() => {
                SourceBuild { requires, ..build }
            }
            _ => self.describe(build)?,
        };
        self.sdists.push(SourceBuild { version: version.into(), ..build });
        Ok(())
    }

    /// The build of an sdist by its own backend.
    pub(super) fn plain_build(
        &mut self,
        Package { name, version, .. }: &Package,
        variant: &Variant,
    ) -> Result<SourceBuild> {
        let is_it = |build: &SourceBuild| build.name == *name && build.version == *version;
        let known = self.sdists.iter().find(|build| is_it(build) && build.setup.matches.is_empty());
        if let Some(build) = known.filter(|_| self.recipe_for(name, version).is_none()) {
            return Ok(build.clone());
        }
        let (build, _) = self.inspect_sdist(name, version, variant)?;
        let build = SourceBuild { version: version.clone(), ..self.describe(build)? };
        self.sdists.retain(|other| !is_it(other));
        self.sdists.push(build.clone());
        Ok(build)
    }

    /// The build that a package of the image gets, unless its wheel will do.
    pub(super) fn build_for(
        &mut self,
        package: &Package,
        variant: &Variant,
    ) -> Result<Option<SourceBuild>> {
        let Package { name, version, repo, .. } = package;
        let recipe = self.recipe_for(name, version).map(|recipe| recipe.layer);
        let is_only_binary = asks(variant, Ecosystem::Pypi).any(|(_, ask)| {
            [name, ":all:"]
                .iter()
                .any(|listed| PypiEntry::parse(ask) == PypiEntry::OnlyBinary(listed))
        });
        let replaces_wheel =
            recipe.is_some_and(|layer| layer.automatic().replaces_wheel == Some(true));
        if repo != BUILT && (!replaces_wheel || is_only_binary || repo != PYPI) {
            return Ok(None);
        }
        self.note_python(variant)?;
        let Some(layer) = self.recipe_for(name, version).map(|recipe| recipe.layer.name.clone())
        else {
            return (repo == BUILT).then(|| self.plain_build(package, variant)).transpose();
        };
        let (build, recorded) = self.inspect_sdist(name, version, variant)?;
        let requires = recorded.map(|metadata| metadata.requires).unwrap_or_default();
        Ok(Some(by_recipe(SourceBuild { version: version.clone(), requires, ..build }, layer)))
    }

    /// A fork of a package that has a recipe is built by that recipe.
    pub(super) fn with_recipe(&self, build: SourceBuild) -> SourceBuild {
        let is_whole = build.source.folder().is_none()
            && !build.source.is_wheel()
            && build.source.subdirectory().is_empty();
        match self
            .recipe_for(&build.name, &build.version)
            .filter(|recipe| is_whole && recipe.variable.is_some())
        {
            Some(recipe) => by_recipe(
                SourceBuild { version: public_version(&build.version).into(), ..build },
                recipe.layer.name.clone(),
            ),
            None => build,
        }
    }
}

fn by_recipe(build: SourceBuild, layer: String) -> SourceBuild {
    SourceBuild {
        layer,
        has_recipe: true,
        setup: BuildSetup::default(),
        backend_requires: Vec::new(),
        ..build
    }
}
