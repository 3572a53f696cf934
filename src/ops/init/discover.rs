//! Finds the files in which the project in the current folder declares its packages, and chooses among them.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use globset::{Glob, GlobSetBuilder};

use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::shell_quoting::quote_if_needed;
use crate::recipe::spec::python::Pyproject;
use crate::recipe::spec::{File, Location};
use crate::system::host;

/// The folders in which people keep requirements and environment files.
const SEARCHED_FOLDERS: [&str; 13] = [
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
const REQUIREMENTS_PATTERNS: [&str; 4] =
    ["*requirements*.{txt,in}", "reqs*.txt", "{requirements,reqs,deps}/*.{txt,in}", "*/reqs*.txt"];
/// The file that is likeliest to list all that the project needs comes first.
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
const USUAL_ENVIRONMENTS: [&str; 2] = ["environment.yml", "environment.yaml"];
/// A file with one of these words in its path is not for running the project.
const DEVELOPMENT_WORDS: [&str; 10] =
    ["build", "ci", "constraints", "dev", "doc", "docs", "lint", "optional", "test", "tests"];

/// What the user chose on the command line.
#[derive(Default)]
pub struct DependencyOptions<'a> {
    pub requirements: &'a [String],
    pub environment: Option<&'a str>,
    pub extras: &'a [String],
    pub groups: &'a [String],
}

/// What `init` found in the current folder.
pub struct Discovery {
    /// Whether the folder holds a Python project.
    pub is_project: bool,
    pub requirements: Vec<String>,
    pub environment: Option<String>,
    /// Whether none of the files that the spec will read lists anything.
    pub lists_no_packages: bool,
    /// Every file that the spec will read.
    pub used_files: Vec<String>,
    /// The files, extras and groups that the spec will not use, each as the option that would add it.
    pub unused_options: Vec<String>,
}

/// The files that could list the project's packages.
#[derive(Default)]
struct Candidates {
    requirements: Vec<String>,
    environments: Vec<String>,
}

pub fn discover(options: &DependencyOptions<'_>) -> Result<Discovery> {
    for path in options.requirements.iter().map(String::as_str).chain(options.environment) {
        ensure!(
            is_file(path),
            Diagnostic::bad_input(format!("there is no file at `{path}`"))
                .hint("the path counts from the current folder")
        );
    }
    let candidates = Candidates::find()?;
    let pyproject = match read("pyproject.toml")? {
        Some(file) => Pyproject::parse(&file)?,
        None => Pyproject::default(),
    };
    let lock = ["uv.lock", "poetry.lock"].into_iter().find(|name| is_file(name));
    let has_setup = is_file("setup.py")
        || read("setup.cfg")?.is_some_and(|file| file.text().contains("[options"));

    let mut requirements = options.requirements.to_vec();
    let mut environment = options.environment.map(String::from);
    if requirements.is_empty() && environment.is_none() && lock.is_none() {
        let has_usual_environment =
            find_usual(&candidates.environments, &USUAL_ENVIRONMENTS).is_some();
        let has_usual_requirements =
            find_usual(&candidates.requirements, &USUAL_REQUIREMENTS).is_some();
        if has_usual_environment || !pyproject.has_dependencies() && !has_usual_requirements {
            environment = choose(&candidates.environments, &USUAL_ENVIRONMENTS, "--environment")?;
        }
        if environment.is_none() && !pyproject.has_dependencies() {
            requirements.extend(choose(
                &candidates.requirements,
                &USUAL_REQUIREMENTS,
                "--requirements",
            )?);
        }
    }

    let mut project_files = Vec::new();
    if pyproject.is_project() {
        project_files.push("pyproject.toml");
    }
    if has_setup {
        project_files.extend(["setup.py", "setup.cfg"]);
    }
    project_files.extend(lock);
    if environment.is_none() {
        project_files.push(".python-version");
    }
    let mut used_paths: Vec<_> =
        project_files.into_iter().filter(|name| is_file(name)).map(String::from).collect();
    used_paths.extend(requirements.iter().chain(&environment).cloned());
    let used_files: Vec<_> =
        used_paths.iter().filter_map(|path| read(path).ok().flatten()).collect();

    let mut unused = candidates.unused(&used_paths, &used_files);
    for extra in pyproject.extras() {
        if !options.extras.contains(extra) {
            unused.push(format!("--extra {extra}"));
        }
    }
    for group in pyproject.groups() {
        if options.groups.iter().all(|chosen| *chosen != group) {
            unused.push(format!("--group {group}"));
        }
    }
    let has_code =
        host::list(Path::new("."))?.iter().any(|name| name.as_encoded_bytes().ends_with(b".py"));
    Ok(Discovery {
        is_project: has_code || !used_paths.is_empty(),
        requirements,
        environment,
        lists_no_packages: used_files.iter().all(lists_nothing),
        used_files: used_paths,
        unused_options: unused,
    })
}

impl Candidates {
    fn find() -> Result<Self> {
        let mut patterns = GlobSetBuilder::new();
        for pattern in REQUIREMENTS_PATTERNS {
            patterns.add(Glob::new(pattern)?);
        }
        let patterns = patterns.build()?;
        let mut candidates = Self::default();
        for folder in SEARCHED_FOLDERS {
            let listed = Path::new(".").join(folder);
            if !listed.is_dir() {
                continue;
            }
            for name in host::list(&listed)? {
                let path = Path::new(folder).join(name);
                let Some(path) = path.to_str().filter(|path| is_file(path)) else { continue };
                if patterns.is_match(path.to_lowercase()) {
                    candidates.requirements.push(path.into());
                } else if is_conda_environment(path) {
                    candidates.environments.push(path.into());
                }
            }
        }
        Ok(candidates)
    }

    /// Returns the option that would add each candidate that is not used.
    fn unused(&self, used_paths: &[String], used_files: &[File]) -> Vec<String> {
        let mut options = Vec::new();
        for (paths, flag) in
            [(&self.requirements, "--requirements"), (&self.environments, "--environment")]
        {
            for path in paths.iter().filter(|path| !used_paths.contains(path)) {
                let name = path.rsplit('/').next().unwrap_or(path);
                let is_mentioned = used_files.iter().any(|file| file.text().contains(name));
                let caveat = if is_mentioned { ", unless another file reads it" } else { "" };
                options.push(format!("{flag} {path}{caveat}"));
            }
        }
        options
    }
}

/// Chooses the first of `usual` that exists, or else the only candidate that is for running the project.
fn choose(candidates: &[String], usual: &[&str], flag: &str) -> Result<Option<String>> {
    if let Some(path) = find_usual(candidates, usual) {
        return Ok(Some(path.clone()));
    }
    let for_running: Vec<_> = candidates.iter().filter(|path| !is_for_development(path)).collect();
    match for_running[..] {
        [] => Ok(None),
        [only] => Ok(Some(only.clone())),
        [first, ..] => bail!(
            Diagnostic::bad_input(format!(
                "several files could list this project's packages: {}",
                quoted_list(candidates)
            ))
            .hint(format!("choose, as with `{flag} {}`", quote_if_needed(first)))
        ),
    }
}

fn find_usual<'a>(candidates: &'a [String], usual: &[&str]) -> Option<&'a String> {
    usual.iter().find_map(|name| candidates.iter().find(|path| path.eq_ignore_ascii_case(name)))
}

fn is_for_development(path: &str) -> bool {
    path.to_lowercase()
        .split(|c: char| !c.is_alphanumeric())
        .any(|word| DEVELOPMENT_WORDS.contains(&word))
}

fn is_conda_environment(path: &str) -> bool {
    let is_yaml = Path::new(path).extension().is_some_and(|extension| {
        extension.eq_ignore_ascii_case("yml") || extension.eq_ignore_ascii_case("yaml")
    });
    is_yaml
        && read(path)
            .ok()
            .flatten()
            .is_some_and(|file| file.text().lines().any(|line| line.starts_with("dependencies:")))
}

fn lists_nothing(file: &File) -> bool {
    file.location().path().ends_with(".python-version")
        || file.text().lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'))
}

fn is_file(path: &str) -> bool {
    Path::new(path).is_file()
}

fn read(path: &str) -> Result<Option<File>> {
    let Some(bytes) = host::read_if_present(Path::new(path))? else { return Ok(None) };
    Ok(Some(File::new(Location::Disk(path.into()), &bytes)?))
}
