//! The first files of a project. Nothing that is there is ever replaced.

mod command;
mod discover;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use include_dir::DirEntry;

pub use command::{InitRequest, InitResult, init};
pub use discover::{Choice, Discovery};

use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
use crate::recipe::spec::{File, Location, Recipe};
use crate::system::atomic_file;
use crate::system::project::{self, FoundSpec, LAYERS, Project, SITES, SPECS};

const TEMPLATE: &str = include_str!("spec.toml");

pub enum Start<'a> {
    Spec(&'a str),
    /// The template's, if none is named.
    Base(Option<&'a str>),
}

pub struct NewSpec {
    pub name: String,
    /// Those that were written.
    pub files: Vec<PathBuf>,
    pub found: Discovery,
}

pub fn write_spec(
    name: Option<&str>,
    start: &Start<'_>,
    targets: &[Target],
    choice: &Choice<'_>,
) -> Result<NewSpec> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let folder = std::env::current_dir()?
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .replace(|c| !is_plain(c), "-");
    let name = name.unwrap_or(folder.trim_start_matches(['-', '_', '.']));
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_plain),
        Diagnostic::bad_input(format!("`{name}` cannot name a spec"))
            .hint("use letters, digits and `-_.`")
    );
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let (default_start, advice) = TEMPLATE.split_once("\n\n").expect("the template has two parts");
    let found = discover::discover(choice)?;
    let mut text = match start {
        Start::Spec(parent) => {
            format!("extends = {}\n", quoted(&FoundSpec::find(parent).map(|_| from_specs(parent))?))
        }
        Start::Base(Some(base)) => format!("base = {}\n", quoted(&from_specs(base))),
        // A project brings its own Python.
        Start::Base(None) => default_start
            .lines()
            .take(if found.is_project { 1 } else { 2 })
            .flat_map(|it| [it, "\n"])
            .collect(),
    };
    if !targets.is_empty() {
        writeln!(
            text,
            "gpus = {}",
            toml::Value::from(Vec::from_iter(targets.iter().map(ToString::to_string)))
        )?;
    }
    if found.is_project {
        writeln!(text, "project = \"..\"")?;
    }
    let path = |path: &String| {
        if Path::new(path).is_absolute() { path.clone() } else { format!("../{path}") }
    };
    match &found.requirements[..] {
        [] => {}
        [one] => writeln!(text, "requirements = {}", quoted(&path(one)))?,
        several => writeln!(
            text,
            "requirements = {}",
            toml::Value::from(several.iter().map(path).collect::<Vec<_>>())
        )?,
    }
    if let Some(file) = &found.environment {
        writeln!(text, "environment = {}", quoted(&path(file)))?;
    }
    for (key, names) in [("extras", choice.extras), ("groups", choice.groups)] {
        if !names.is_empty() {
            writeln!(text, "{key} = {}", toml::Value::from(names.to_vec()))?;
        }
    }
    let mut files = BTreeMap::from([(
        Path::new(SPECS).join(format!("{name}.toml")),
        format!("{text}\n{advice}").into_bytes(),
    )]);
    if !Path::new(".gitignore").exists() {
        files.insert(".gitignore".into(), b"/out/\n".into());
    }
    Ok(NewSpec { name: name.into(), files: write_all(files)?, found })
}

/// A path or a local reference that counts from the project, as it must be written in `specs/`.
fn from_specs(written: &str) -> String {
    match written.split_once(':') {
        Some((form, path)) if !path.starts_with('/') => format!("{form}:../{path}"),
        None if written.contains(['/', '.'])
            && Path::new(written).is_relative()
            && Path::new(written).exists() =>
        {
            format!("../{written}")
        }
        _ => written.into(),
    }
}

fn of_catalogue(what: &str, folder: &str, name: &str) -> Result<(PathBuf, Vec<u8>)> {
    let path = Path::new(folder).join(format!("{name}.toml"));
    match project::read(&Location::Catalogue(path.clone()))? {
        Some(bytes) => Ok((path, bytes)),
        None => bail!(Diagnostic::unknown(
            &format!("{what} of the catalogue"),
            name,
            Project::current().names(folder)?
        )),
    }
}

pub fn copy_site(name: &str) -> Result<Vec<PathBuf>> {
    write_all([of_catalogue("site", SITES, name)?].into())
}

/// Copies a layer of the catalogue, with the files that it names.
pub fn copy_layer(name: &str) -> Result<Vec<PathBuf>> {
    let (path, bytes) = of_catalogue("layer", LAYERS, name)?;
    let recipe = Recipe::parse_layer(&File::new(Location::Catalogue(path.clone()), &bytes)?)?;
    let mut files = BTreeMap::new();
    for location in recipe.named_files() {
        let Location::Catalogue(path) = location else { continue };
        if let Some(entry) = project::in_catalogue(&path) {
            collect(entry, &path, &mut files);
        }
    }
    // Layers share keys, and one that is there already serves.
    files.retain(|path, bytes| std::fs::read(path).ok().as_ref() != Some(bytes));
    files.insert(path, bytes);
    write_all(files)
}

fn collect(entry: &DirEntry<'static>, path: &Path, files: &mut BTreeMap<PathBuf, Vec<u8>>) {
    files.extend(entry.as_file().map(|file| (path.into(), file.contents().into())));
    for child in entry.children() {
        collect(child, &path.join(child.path().file_name().unwrap_or_default()), files);
    }
}

pub fn write_all(files: BTreeMap<PathBuf, Vec<u8>>) -> Result<Vec<PathBuf>> {
    if let Some(path) = files.keys().find(|path| path.symlink_metadata().is_ok()) {
        bail!(
            Diagnostic::bad_input(format!("`{}` is there already", path.display()))
                .hint("edit it, or move it away first")
        );
    }
    files.iter().try_for_each(|(path, bytes)| atomic_file::write(path, bytes))?;
    Ok(files.into_keys().collect())
}
