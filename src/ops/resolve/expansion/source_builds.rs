//! Decides how each chosen package is built: by a layer's recipe, by its own backend, or not at
//! all.

use anyhow::Result;

use super::Expander;
use crate::ops::resolve::requirements;
use crate::packages::pypi::metadata::{Metadata, public_version};
use crate::recipe::lock::{BUILT, PYPI, Package};
use crate::recipe::spec::python::PypiEntry;
use crate::recipe::spec::{BuildSetup, Ecosystem, SourceBuild, Variant};

impl Expander<'_, '_> {
    /// Learns the requirements of an sdist for the solver. A build script that imports the
    /// framework is not run yet, since it might see the wrong version. The sdist's recorded
    /// metadata is used.
    pub(super) fn read_sdist(
        &mut self,
        name: &str,
        version: &str,
        variant: &Variant,
    ) -> Result<()> {
        let (build, recorded) = self.inspect_sdist(name, version, variant)?;
        let is_expensive =
            !build.setup.matches.is_empty() || self.recipe_for(name, version).is_some();
        let build = match recorded {
            Some(Metadata { requires, .. }) if is_expensive && !build.has_metadata() => {
                SourceBuild { requires, ..build }
            }
            _ => self.read_metadata(build)?,
        };
        self.sdists.push(SourceBuild { version: version.into(), ..build });
        Ok(())
    }

    /// Returns the build of an sdist by its own backend.
    pub(super) fn backend_build(
        &mut self,
        Package { name, version, .. }: &Package,
        variant: &Variant,
    ) -> Result<SourceBuild> {
        let is_same_release =
            |build: &SourceBuild| build.name == *name && build.version == *version;
        let known = self
            .sdists
            .iter()
            .find(|build| is_same_release(build) && build.setup.matches.is_empty());
        if let Some(build) = known
            && self.recipe_for(name, version).is_none()
        {
            return Ok(build.clone());
        }
        let (build, _) = self.inspect_sdist(name, version, variant)?;
        let build = SourceBuild { version: version.clone(), ..self.read_metadata(build)? };
        self.sdists.retain(|other| !is_same_release(other));
        self.sdists.push(build.clone());
        Ok(build)
    }

    /// Returns the build of a chosen package, or `None` if its wheel is installed as it is.
    pub(super) fn build_for(
        &mut self,
        package: &Package,
        variant: &Variant,
    ) -> Result<Option<SourceBuild>> {
        let Package { name, version, repo, .. } = package;
        let recipe = self.recipe_for(name, version).map(|recipe| recipe.layer);
        let is_only_binary = requirements(variant, Ecosystem::Pypi).any(|(_, requirement)| {
            [name, ":all:"]
                .iter()
                .any(|listed| PypiEntry::parse(requirement) == PypiEntry::OnlyBinary(listed))
        });
        let replaces_wheel =
            recipe.is_some_and(|layer| layer.automatic().replaces_wheel == Some(true));
        if repo != BUILT && (!replaces_wheel || is_only_binary || repo != PYPI) {
            return Ok(None);
        }
        self.ensure_python(variant)?;
        let Some(layer) = self.recipe_for(name, version).map(|recipe| recipe.layer.name.clone())
        else {
            if repo != BUILT {
                return Ok(None);
            }
            return Ok(Some(self.backend_build(package, variant)?));
        };
        let (build, recorded) = self.inspect_sdist(name, version, variant)?;
        let requires = recorded.map(|metadata| metadata.requires).unwrap_or_default();
        Ok(Some(recipe_build(SourceBuild { version: version.clone(), requires, ..build }, layer)))
    }

    /// If `build` is of a fork of a package that has a recipe, makes that recipe build it.
    pub(super) fn apply_recipe(&self, build: SourceBuild) -> SourceBuild {
        let is_whole_repository = build.source.folder().is_none()
            && !build.source.is_wheel()
            && build.source.subdirectory().is_empty();
        match self.recipe_for(&build.name, &build.version) {
            Some(recipe) if is_whole_repository && recipe.variable.is_some() => {
                let version = public_version(&build.version).into();
                recipe_build(SourceBuild { version, ..build }, recipe.layer.name.clone())
            }
            _ => build,
        }
    }
}

fn recipe_build(build: SourceBuild, layer: String) -> SourceBuild {
    SourceBuild {
        layer,
        has_recipe: true,
        setup: BuildSetup::default(),
        backend_requires: Vec::new(),
        ..build
    }
}
