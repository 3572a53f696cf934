//! Takes the recipes out of an image, and compares the image with what they give.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use anyhow::{Context as _, Result, ensure};

use crate::base::byte_range::MAX_READ_SIZE;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::image_path::is_inside;
use crate::format::oci::{Image, label};
use crate::format::tree::{Entry, Kind};
use crate::image::{Files, Opened, ScanMode};
use crate::ops::Context;
use crate::ops::compare::{self, DifferingFile, StepDifference};
use crate::ops::export::{FileFormat, write_file};
use crate::ops::request::BuildRequest;
use crate::ops::resolve::provenance;
use crate::sources::file_set::{Content, FileSet};

/// Writes the image's recipes into `project`. The request's spec is a path in that folder.
pub fn unpack_recipes(original: &Opened, project: &Path) -> Result<BuildRequest> {
    let label = |name| original.image.as_ref()?.config.runtime.labels.get(name);
    let recipe = label(label::RECIPE).with_context(|| {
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
    let request = BuildRequest::from_recipe_label(recipe)
        .filter(|request| stays_in_project(&request.spec))
        .with_context(|| {
            let label = label::RECIPE;
            Diagnostic::bad_input(format!("its label `{label}` names no spec among its recipes"))
        })?;
    read_recipes(&original.files)?.copy_to(project)?;
    Ok(request)
}

fn stays_in_project(spec: &str) -> bool {
    spec.starts_with("./") && Path::new(spec).components().all(|part| part != Component::ParentDir)
}

fn read_recipes(files: &Files) -> Result<FileSet> {
    let folder = files.tree.real_path(format!("{}/{}", provenance::FOLDER, provenance::RECIPES))?;
    let mut recipes = FileSet::default();
    for (path, node) in files.tree.walk().filter(|(path, _)| is_inside(path, &folder)) {
        let name = &path[folder.len() + 1..];
        let mode = u32::from(node.meta.mode) & 0o755;
        match node.kind {
            Kind::File { size, .. } => {
                let mut bytes = Vec::new();
                for offset in (0..size).step_by(usize::try_from(MAX_READ_SIZE)?) {
                    let piece =
                        files.with_file(&path, |file| file.skip(offset)?.head(MAX_READ_SIZE))?;
                    bytes.extend(piece.unwrap_or_default());
                }
                recipes.insert(Entry::file(name, mode, &bytes), Content::Memory(bytes));
            }
            Kind::Symlink(_) => {
                let link = Entry::new(name, mode, node.kind.clone());
                recipes.insert(link, Content::Memory(Vec::new()));
            }
            _ => {}
        }
    }
    Ok(recipes)
}

/// How `rebuilt` differs from `original`, grouped by the step that made each file.
/// What a SIF says of itself is not believed: all its bytes are compared.
pub fn differences(
    context: &Context<'_>,
    original: &Opened,
    rebuilt: &Image,
) -> Result<Vec<StepDifference>> {
    let work = context.scratch()?.work_folder()?;
    let (files, other_cause) = if let Some(sif) = &original.sif {
        let rebuilt_sif = work.path.join("again.sif");
        let digest = write_file(context, rebuilt, FileFormat::Sif, &rebuilt_sif, || Ok(()))?;
        let (original_digest, _) = Digest::from_reader(fs_err::File::open(sif)?.file())?;
        if digest == original_digest {
            return Ok(Vec::new());
        }
        let files = Files::open(&rebuilt_sif, ScanMode::Lazy)?;
        (files, "the SIF around the files, which a signature or an overlay changes")
    } else {
        // The config names the tar of each blob, however a registry has compressed it.
        if original.image.as_ref().is_some_and(|image| image.config_json == rebuilt.config_json) {
            return Ok(Vec::new());
        }
        let files = Files::from_image(context.store, rebuilt, ScanMode::Lazy)?;
        (files, "the config, or how the files are packed")
    };

    let mut by_step: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for file in compare::files(&original.files, &files)? {
        let step =
            files.created_by(&file.path).map_or_else(|| "no step".into(), ToString::to_string);
        by_step.entry(step).or_default().push(DifferingFile {
            file,
            cause: None,
            packages: BTreeSet::new(),
        });
    }
    if by_step.is_empty() {
        by_step.insert(other_cause.into(), Vec::new());
    }
    Ok(by_step.into_iter().map(|(step, files)| StepDifference { step, files }).collect())
}
