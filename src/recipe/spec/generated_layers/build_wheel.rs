//! Generates the layer that builds one package's wheel with the package's own backend.

use std::collections::BTreeMap;
use std::path::Path;

use super::{BUILT_FOLDER, Generator, PYTHON};
use crate::recipe::spec::catalogue::Catalogue;
use crate::recipe::spec::expansion::{Python, PythonFrom, SourceBuild};
use crate::recipe::spec::keys::{EnvValue, Recipe};
use crate::recipe::spec::packages::Ecosystem;

const BUILD_SCRIPT: &str = include_str!("build_wheel.py");

/// These variables give the version to the tools that would otherwise read it from git.
const VERSION_VARIABLES: [&str; 5] = [
    "PBR_VERSION",
    "PDM_BUILD_SCM_VERSION",
    "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "SETUPTOOLS_SCM_PRETEND_VERSION",
    "UV_DYNAMIC_VERSIONING_BYPASS",
];

impl Generator<'_> {
    /// The recipe of the layer that makes a wheel of `build`. `is_for_gpu` says that there is a target.
    pub fn wheel(
        &self,
        build: &SourceBuild,
        python: &Python,
        catalogue: &Catalogue,
        is_for_gpu: bool,
    ) -> Recipe {
        let setup = &build.setup;
        let mut recipe = Recipe::default();
        recipe.sources.insert(self.text(build.source_name()), self.source(&build.source));
        recipe.build_needs = setup.build_needs.iter().map(|name| self.text(name)).collect();
        match python.from {
            PythonFrom::Conda => recipe.needs.push(self.text(PYTHON)),
            PythonFrom::Deb if setup.build_needs.is_empty() => {
                recipe.build.deb.push(self.text("python3"));
            }
            PythonFrom::Deb => recipe.build.deb.push(self.text("python3-dev")),
            PythonFrom::Base => {}
        }
        let requires = setup.build_requires.iter().chain(&build.backend_requires);
        // The image's own framework is there, whatever version the backend would have liked.
        let requires =
            requires.filter(|line| !setup.matches.contains(&Ecosystem::Pypi.package_name(line)));
        recipe.build.pypi = requires.map(|line| self.text(line)).collect();

        let source = Path::new("/build").join(build.source_name());
        let mut env = BTreeMap::from([
            ("IMGBUILD_SOURCE", source.display().to_string()),
            ("IMGBUILD_SUBDIRECTORY", build.source.subdirectory().into()),
            ("IMGBUILD_OUTPUT", format!("{BUILT_FOLDER}/{}", build.layer)),
            ("IMGBUILD_BACKEND", setup.backend.clone()),
            ("IMGBUILD_BACKEND_PATH", setup.backend_path.join(":")),
        ]);
        if build.editable
            && let Some(folder) = build.source.folder()
        {
            env.insert("IMGBUILD_PLACE", self.image_path(folder));
        }
        if let Some(version) = &setup.tagged_version {
            env.extend(VERSION_VARIABLES.map(|name| (name, version.clone())));
        }
        for needed in setup.build_needs.iter().filter_map(|name| catalogue.layer(name)) {
            let automatic = needed.automatic();
            env.extend(
                automatic.build_env.iter().map(|(name, value)| (name.as_str(), value.clone())),
            );
            if is_for_gpu && automatic.per_gpu == Some(true) {
                recipe.build.per_gpu = Some(self.spec_start.with(true));
            }
        }
        let env = env
            .into_iter()
            .map(|(name, value)| (self.text(name), self.spec_start.with(EnvValue::Replace(value))));
        recipe.build.env = env.collect();
        recipe.build.run =
            Some(self.text(format!("exec python3 - <<'SCRIPT'\n{BUILD_SCRIPT}SCRIPT\n")));
        recipe
    }
}
