//! Finds the files in which the project in the current folder declares its packages, and chooses among them.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use globset::{Glob, GlobSetBuilder};

use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::recipe::spec::python::Pyproject;
use crate::recipe::spec::{File, Location};

/// Where people keep such files.
const FOLDERS: [&str; 13] = [
    "",
    "ci",
    "conda",
    "configs",
    "deps",
    "docker",
    "env",
    "environment",
    "environments",
    "envs",
    "reqs",
    "requirements",
    "setup",
];
const REQUIREMENTS: [&str; 4] =
    ["*requirements*.{txt,in}", "reqs*.txt", "{requirements,reqs,deps}/*.{txt,in}", "*/reqs*.txt"];
/// From the likeliest to be all that the project needs.
const USUAL_REQUIREMENTS: [&str; 8] = [
    "requirements.txt",
    "requirements/requirements.txt",
    "requirements-base.txt",
    "requirements_base.txt",
    "requirements/base.txt",
    "requirements/common.txt",
    "requirements/main.txt",
    "requirements.in",
];
/// A file with one of these in its name is not for running the project.
const SIDE_WORDS: [&str; 10] =
    ["build", "ci", "constraints", "dev", "doc", "docs", "lint", "optional", "test", "tests"];

/// What the user chose on the command line.
#[derive(Default)]
pub struct Choice<'a> {
    pub requirements: &'a [String],
    pub environment: Option<&'a str>,
    pub extras: &'a [String],
    pub groups: &'a [String],
}

#[derive(Default)]
pub struct Discovery {
    /// Whether the folder holds a Python project.
    pub is_project: bool,
    pub requirements: Vec<String>,
    pub environment: Option<String>,
    /// Whether those that list packages list none.
    pub is_blank: bool,
    /// Every file that the spec will read.
    pub took: Vec<String>,
    /// What it will not, each with the flag that takes it.
    pub left: Vec<String>,
}

fn read(path: &str) -> Result<Option<File>> {
    let bytes = crate::system::host::read_if_present(Path::new(path))?;
    Ok(bytes.map(|bytes| File::new(Location::Disk(path.into()), &bytes)).transpose()?)
}

/// The files of requirements, and the environment files.
fn candidates() -> Result<(Vec<String>, Vec<String>)> {
    let mut patterns = GlobSetBuilder::new();
    for pattern in REQUIREMENTS {
        patterns.add(Glob::new(pattern)?);
    }
    let patterns = patterns.build()?;
    let mut requirements = Vec::new();
    let mut environments = Vec::new();
    for folder in FOLDERS.into_iter().filter(|folder| Path::new(".").join(folder).is_dir()) {
        let names = crate::system::host::list(&Path::new(".").join(folder))?.into_iter();
        let paths =
            names.filter_map(|name| Some(Path::new(folder).join(name).to_str()?.to_owned()));
        for path in paths.filter(|path| Path::new(path).is_file()) {
            let lower = path.to_lowercase();
            let is_yaml = Path::new(&lower)
                .extension()
                .is_some_and(|ending| ending == "yml" || ending == "yaml");
            let lists_packages =
                |file: File| file.text().lines().any(|line| line.starts_with("dependencies:"));
            if patterns.is_match(&lower) {
                requirements.push(path);
            } else if is_yaml && read(&path).ok().flatten().is_some_and(lists_packages) {
                environments.push(path);
            }
        }
    }
    Ok((requirements, environments))
}

fn is_side_file(path: &str) -> bool {
    path.to_lowercase().split(|c: char| !c.is_alphanumeric()).any(|word| SIDE_WORDS.contains(&word))
}

/// The first of `usual` that is there, or else the only one that is for running the project.
fn choose(found: &[String], usual: &[&str], flag: &str) -> Result<Option<String>> {
    let usual =
        usual.iter().find_map(|name| found.iter().find(|path| path.eq_ignore_ascii_case(name)));
    let main: Vec<_> = found.iter().filter(|path| !is_side_file(path)).collect();
    match (usual, &main[..]) {
        (Some(path), _) | (None, &[path]) => Ok(Some(path.clone())),
        (None, []) => Ok(None),
        (None, [first, ..]) => bail!(
            Diagnostic::bad_input(format!(
                "several files could list this project's packages: {}",
                quoted_list(found)
            ))
            .hint(format!(
                "choose, as with `{flag} {}`",
                crate::base::shell_quoting::quote_if_needed(first)
            ))
        ),
    }
}

pub fn discover(choice: &Choice<'_>) -> Result<Discovery> {
    for path in choice.requirements.iter().map(String::as_str).chain(choice.environment) {
        ensure!(
            Path::new(path).is_file(),
            Diagnostic::bad_input(format!("there is no file at `{path}`"))
                .hint("the path counts from the current folder")
        );
    }
    let (requirements, environments) = candidates()?;
    let pyproject =
        read("pyproject.toml")?.as_ref().map(Pyproject::parse).transpose()?.unwrap_or_default();
    let is_there = |name: &&str| Path::new(name).is_file();
    let lock = ["uv.lock", "poetry.lock"].into_iter().find(is_there);
    let has_setup = is_there(&"setup.py")
        || read("setup.cfg")?.is_some_and(|file| file.text().contains("[options"));
    let mut found = Discovery {
        requirements: choice.requirements.into(),
        environment: choice.environment.map(String::from),
        ..Discovery::default()
    };

    if found.requirements.is_empty() && found.environment.is_none() && lock.is_none() {
        let usual = ["environment.yml", "environment.yaml"];
        let has_usual = |names: &[&str], paths: &[String]| {
            names.iter().any(|name| paths.iter().any(|path| path.eq_ignore_ascii_case(name)))
        };
        if has_usual(&usual, &environments)
            || !pyproject.has_dependencies() && !has_usual(&USUAL_REQUIREMENTS, &requirements)
        {
            found.environment = choose(&environments, &usual, "--environment")?;
        }
        if found.environment.is_none() && !pyproject.has_dependencies() {
            found.requirements.extend(choose(
                &requirements,
                &USUAL_REQUIREMENTS,
                "--requirements",
            )?);
        }
    }

    let own = [
        ("pyproject.toml", pyproject.is_project()),
        ("setup.py", has_setup),
        ("setup.cfg", has_setup),
    ];
    let own = own.into_iter().filter(|(_, counts)| *counts).map(|(name, _)| name).chain(lock);
    let version = found.environment.is_none().then_some(".python-version");
    found.took = own.chain(version).filter(is_there).map(String::from).collect();
    found.took.extend(found.requirements.iter().chain(&found.environment).cloned());
    let has_code = crate::system::host::list(Path::new("."))?
        .iter()
        .any(|name| name.as_encoded_bytes().ends_with(b".py"));
    found.is_project = has_code || !found.took.is_empty();

    let texts: Vec<_> = found.took.iter().filter_map(|path| read(path).ok().flatten()).collect();
    let mut lines = texts
        .iter()
        .filter(|file| !file.location().path().ends_with(".python-version"))
        .flat_map(|file| file.text().lines());
    found.is_blank = lines.all(|line| line.trim().is_empty() || line.trim().starts_with('#'));
    let is_included = |path: &str| {
        texts.iter().any(|file| file.text().contains(path.rsplit('/').next().unwrap_or(path)))
    };
    for (paths, flag) in [(requirements, "--requirements"), (environments, "--environment")] {
        let left = paths.into_iter().filter(|path| !found.took.contains(path));
        found.left.extend(left.map(|path| {
            let doubt = if is_included(&path) { ", unless another file reads it" } else { "" };
            format!("{flag} {path}{doubt}")
        }));
    }
    let extras = pyproject.extras().into_iter().filter(|extra| !choice.extras.contains(extra));
    found.left.extend(extras.map(|extra| format!("--extra {extra}")));
    let groups = pyproject
        .groups()
        .into_iter()
        .filter(|group| choice.groups.iter().all(|chosen| chosen != group));
    found.left.extend(groups.map(|group| format!("--group {group}")));
    Ok(found)
}
