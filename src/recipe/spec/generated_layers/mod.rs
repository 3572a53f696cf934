//! The layers that imgbuild generates: one to build each wheel, and one for the project's code.

mod build_wheel;
mod copy_project;

use std::path::Path;

use super::keys;
use super::python::Origin;
use super::spanned::Text;
use super::variant::RecipeFinder;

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
const LOCAL_FILES: [&str; 7] =
    [".ipynb_checkpoints", ".venv", "*.egg-info", "*.log", "nohup.out", "__pycache__", "venv"];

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
}
