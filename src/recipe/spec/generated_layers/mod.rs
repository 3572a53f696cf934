//! The layers that imgbuild generates: one to build each wheel, and one for the project's code.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use super::catalogue::Catalogue;
use super::expansion::{Python, PythonFrom, SourceBuild};
use super::keys::{self, EnvValue, Recipe};
use super::packages::Ecosystem;
use super::python::Origin;
use super::spanned::Text;
use super::variant::RecipeFinder;
use crate::base::shell_quoting::quote;

/// The layer with the project's own code, which lies above the spec's.
pub const PROJECT_LAYER: &str = "project";
/// The layer that takes a spec's own Debian and conda packages, so that builds can see them.
pub const ENVIRONMENT_LAYER: &str = "environment";
/// The name by which a layer needs conda's Python, and that layer's variable for the version.
pub const PYTHON: &str = "python";
/// Where a package's build leaves its result, in a folder of the layer's name.
pub const BUILT_FOLDER: &str = "/imgbuild-built";
/// Makes a build's script only report on the package.
pub const DESCRIBE_VARIABLE: &str = "IMGBUILD_DESCRIBE";
/// Where an image has its project.
pub const PROJECT_FOLDER: &str = "/opt/project";
const OTHER_FOLDERS: &str = "/opt/src";
/// These files belong to one machine, so they are left out even where there is no `.gitignore`.
const LOCAL_FILES: [&str; 8] = [
    ".env",
    ".ipynb_checkpoints",
    ".venv",
    "*.egg-info",
    "*.log",
    "nohup.out",
    "__pycache__",
    "venv",
];
const BUILD_SCRIPT: &str = include_str!("build_wheel.py");
/// These variables give the version to the tools that would otherwise read it from git.
const VERSION_VARIABLES: [&str; 5] = [
    "PBR_VERSION",
    "PDM_BUILD_SCM_VERSION",
    "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "SETUPTOOLS_SCM_PRETEND_VERSION",
    "UV_DYNAMIC_VERSIONING_BYPASS",
];

pub struct Generator<'a> {
    /// The start of the spec's file. Paths are relative to its folder.
    pub spec_start: Text,
    pub finder: &'a dyn RecipeFinder,
}

impl Generator<'_> {
    fn text(&self, value: impl Into<String>) -> Text {
        self.spec_start.with(value.into())
    }

    pub fn source(&self, origin: &Origin) -> keys::Source {
        let text = |value: &String| Some(self.text(value));
        let plain = keys::Source::default();
        match origin {
            Origin::Sdist { pypi } => keys::Source { pypi: text(pypi), ..plain },
            Origin::Git { git, rev, .. } => {
                keys::Source { git: text(git), rev: text(rev), ..plain }
            }
            Origin::Url { url, sha256, .. } => {
                keys::Source { url: text(url), sha256: sha256.as_ref().and_then(text), ..plain }
            }
            Origin::Path { path } => {
                let exclude = LOCAL_FILES.map(|pattern| self.text(pattern)).into();
                keys::Source { path: text(path), exclude, ..plain }
            }
        }
    }

    /// Where the folder at `path` is copied to in the image.
    pub fn image_path(&self, path: &str) -> String {
        let location = self.spec_start.locate(path);
        let destination = if let Some(relative) = self.finder.relative(&location) {
            Path::new(PROJECT_FOLDER).join(relative)
        } else {
            let absolute = location.absolute().unwrap_or_default();
            Path::new(OTHER_FOLDERS).join(absolute.file_name().unwrap_or_default())
        };
        destination.components().as_path().display().to_string()
    }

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

    /// The recipe of the layer that copies `folders` into the image. The first is the working folder.
    /// `installed` lists the image paths of the editable packages.
    pub fn project(&self, folders: &[&str], installed: &[String]) -> Recipe {
        let mut recipe = Recipe::default();
        let mut script = String::new();
        let mut copied: Vec<String> = Vec::new();
        for folder in folders {
            let destination = self.image_path(folder);
            if copied.iter().any(|outer| Path::new(&destination).starts_with(outer)) {
                continue;
            }
            let name = if copied.is_empty() {
                "code".into()
            } else {
                format!("code-{}", copied.len() + 1)
            };
            recipe
                .sources
                .insert(self.text(&name), self.source(&Origin::Path { path: (*folder).into() }));
            if !installed.iter().any(|inner| Path::new(inner).starts_with(&destination)) {
                writeln!(script, "rm -rf {}", quote(&destination)).ok();
            }
            // `-u` keeps a build's output from being replaced by a stale copy from the user's machine.
            writeln!(script, "mkdir -p {name} {0}\ncp -aRu {name}/. {0}", quote(&destination)).ok();
            copied.push(destination);
        }
        recipe.workdir = copied.first().map(|destination| self.text(destination));
        recipe.build.run = Some(self.text(script));
        recipe
    }
}
