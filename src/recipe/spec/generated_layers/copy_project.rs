//! Generates the layer that copies the project's own code into the image.

use std::fmt::Write;
use std::path::Path;

use super::Generator;
use crate::base::shell_quoting::quote;
use crate::recipe::spec::keys::Recipe;
use crate::recipe::spec::python::Origin;

impl Generator<'_> {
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
