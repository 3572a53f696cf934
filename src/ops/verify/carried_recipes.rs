//! Takes the recipes out of an image, and compares it with what they give.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::{Context as _, Result, ensure};

use crate::base::byte_range::MAX_PIECE;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::image_path::is_inside;
use crate::format::oci::{Image, label};
use crate::format::tree::{Entry, Kind};
use crate::image::Opened;
use crate::image::{Depth, Files};
use crate::ops::Context;
use crate::ops::compare::{self, Difference, DifferingFile};
use crate::ops::export::{Form, write_file};
use crate::ops::resolve::provenance;
use crate::sources::file_set::{Content, FileSet};

impl Opened {
    /// Writes its recipes into `project`, and returns the arguments of `make` that build it there.
    pub fn unpack_recipes(&self, project: &Path) -> Result<Vec<String>> {
        let label = |name| self.image.as_ref()?.config.runtime.labels.get(name);
        let arguments = label(label::RECIPE).with_context(|| {
            Diagnostic::bad_input("it carries no recipes")
                .hint("name a SIF, a layout or a reference that imgbuild made")
        })?;
        let version = label(label::VERSION).map_or("", String::as_str);
        ensure!(
            version == env!("CARGO_PKG_VERSION"),
            Diagnostic::bad_input(format!("it was made by imgbuild {version}"))
                .hint("verify it with that version")
        );
        ensure!(
            label(label::RESUMED).is_none(),
            Diagnostic::failure("its build was resumed, and cannot be reproduced")
                .hint("ask for one that was made without `--resume`")
        );
        let arguments: Vec<String> = serde_json::from_str(arguments).unwrap_or_default();
        let is_inside_project = |spec: &String| {
            spec.starts_with("./")
                && Path::new(spec).components().all(|it| it != Component::ParentDir)
        };
        ensure!(
            arguments.first().is_some_and(is_inside_project),
            Diagnostic::bad_input(format!(
                "its label `{}` names no spec among its recipes",
                label::RECIPE
            ))
        );
        self.recipes()?.copy_to(project)?;
        Ok(arguments)
    }

    fn recipes(&self) -> Result<FileSet> {
        let folder =
            self.files.tree.real_path(format!("{}/{}", provenance::FOLDER, provenance::RECIPES))?;
        let mut recipes = FileSet::default();
        for (path, node) in self.files.tree.walk().filter(|(path, _)| is_inside(path, &folder)) {
            let name = &path[folder.len() + 1..];
            let mode = u32::from(node.meta.mode) & 0o755;
            if let Kind::File { .. } = node.kind {
                let mut bytes = Vec::new();
                for offset in (0..node.kind.size()).step_by(usize::try_from(MAX_PIECE)?) {
                    let piece = self.files.with_file(&path, |it| it.after(offset)?.head(MAX_PIECE));
                    bytes.extend(piece?.unwrap_or_default());
                }
                recipes.insert(Entry::file(name, mode, &bytes), Content::Memory(bytes));
            } else if let Kind::Symlink(_) = node.kind {
                recipes
                    .insert(Entry::new(name, mode, node.kind.clone()), Content::Memory(Vec::new()));
            }
        }
        Ok(recipes)
    }

    /// How `rebuilt` differs from it, by the step that made each file. What a SIF says of itself is
    /// not believed: all its bytes are compared.
    pub fn differences(&self, context: &Context<'_>, rebuilt: &Image) -> Result<Vec<Difference>> {
        let work = context.scratch()?.work()?;
        let (files, wrapping) = if let Some(sif) = &self.sif {
            let again = work.path.join("again.sif");
            let digest = write_file(context, rebuilt, Form::Sif, &again, || Ok(()))?;
            if digest == Digest::of_reader(fs_err::File::open(sif)?.file())?.0 {
                return Ok(Vec::new());
            }
            (
                Files::at(&again, Depth::Glance)?,
                "the SIF around the files, which a signature or an overlay changes",
            )
        } else {
            // The config names each layer's tar, however a registry has compressed that.
            if self.image.as_ref().is_some_and(|it| it.config_json == rebuilt.config_json) {
                return Ok(Vec::new());
            }
            (
                Files::of_image(context.store, rebuilt, Depth::Glance)?,
                "the config, or how the files are packed",
            )
        };
        let mut by_step: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for file in compare::files(&self.files, &files)? {
            let maker = files.maker(&file.path).map_or("no step", String::as_str);
            by_step.entry(maker).or_default().push(DifferingFile { file, cause: None });
        }
        if by_step.is_empty() {
            by_step.insert(wrapping, Vec::new());
        }
        Ok(by_step
            .into_iter()
            .map(|(step, files)| Difference { step: step.into(), files })
            .collect())
    }
}
