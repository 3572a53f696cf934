//! Chooses Python packages with uv, for the image's Python and never the host's.

mod locked_file;
mod pip_compile;
mod placeholder_wheel;
mod tied_index;
mod uv_errors;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::metadata::{Metadata, is_satisfied_by, normalize_version};
use super::uv::Uv;
use super::{Interpreter, PresentKind, PresentPackage};
use crate::net::fetch::Fetcher;
use crate::packages::solver::{Candidates, Problem, Solver};
use crate::recipe::lock::{Package, RepoRequest, Request};
use crate::recipe::spec::Ecosystem;
use crate::recipe::spec::python::{PypiEntry, marker_environment};
use crate::storage::scratch::WorkFolder;
use pip_compile::{CompileInput, PylockPackage};

/// The folder, in the solver's work folder, of the index that lists the packages tied to an index.
const TIED_INDEX: &str = "tied";

/// Everything that a variant's solutions depend on, apart from its request.
pub struct Environment {
    pub python: Interpreter,
    pub present: BTreeMap<String, PresentPackage>,
    /// For each layer with a script, the layers that the script sees, including its own.
    pub visible_layers: BTreeMap<String, BTreeSet<String>>,
    /// The packages of which a build must see the image's own copy.
    pub frameworks: Vec<String>,
    /// The requirements in the order in which they were written. In a conflict uv favours the
    /// earlier.
    pub requirement_order: Vec<String>,
    /// The metadata of the sdists that have been read so far.
    pub sdists: Vec<Metadata>,
}

/// The error for an sdist whose requirements uv cannot tell without running its code.
#[derive(Debug)]
pub struct NeedsMetadata {
    pub name: String,
    pub version: String,
}

impl fmt::Display for NeedsMetadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the requirements of {} {} are not known", self.name, self.version)
    }
}

impl std::error::Error for NeedsMetadata {}

pub struct PypiSolver<'a> {
    fetcher: &'a Fetcher<'a>,
    uv: Uv,
    work: WorkFolder,
    environment: Environment,
    repos: BTreeMap<String, RepoRequest>,
    /// The image's entries that are options, such as `--no-binary`. They apply to all its layers.
    options: BTreeSet<String>,
    /// The path of the empty wheel that stands in for each present package.
    placeholders: BTreeMap<String, PathBuf>,
    /// Every package whose hash is known, by its path.
    known: BTreeMap<String, Package>,
}

impl<'a> PypiSolver<'a> {
    pub fn new(
        fetcher: &'a Fetcher<'a>,
        work: WorkFolder,
        environment: Environment,
        request: &Request,
    ) -> Result<Self> {
        tied_index::write(fetcher, &request.repos, &work.path.join(TIED_INDEX))?;
        let entries = request.layers.values().flat_map(|layer| &layer.requirements);
        let options = entries.filter(|entry| {
            !matches!(PypiEntry::parse(entry), PypiEntry::Requirement(_) | PypiEntry::Constraint(_))
        });
        Ok(Self {
            fetcher,
            uv: Uv::open(fetcher, &environment.python, &work.path)?,
            placeholders: placeholder_wheel::write_all(
                &environment.present,
                &environment.python,
                &work.path.join("present"),
            )?,
            options: options.cloned().collect(),
            repos: request.repos.clone(),
            known: BTreeMap::new(),
            work,
            environment,
        })
    }

    fn has_option(&self, option: PypiEntry<'_>) -> bool {
        self.options.contains(&option.to_string())
    }

    fn is_visible_to(&self, package: &PresentPackage, build_layer: &str) -> bool {
        let Some(layer) = &package.layer else { return true };
        self.environment
            .visible_layers
            .get(build_layer)
            .is_some_and(|layers| layers.contains(layer))
    }

    fn compile_input(&self, problem: &Problem<'_>) -> CompileInput {
        let mut input = CompileInput {
            requirements: problem.requirements.clone(),
            is_for_image: problem.build_layer.is_none(),
            ..CompileInput::default()
        };
        let mut chosen: BTreeSet<_> = problem.pinned.iter().map(|package| &package.name).collect();
        for package in problem.pinned {
            if input.is_for_image {
                input.requirements.insert(package.pinned_requirement());
            } else if self.environment.frameworks.contains(&package.name) {
                input.pins.push(package.pinned_requirement());
            }
            input.prefer(&package.name, &package.version);
        }
        if let Candidates::Only(packages) = problem.candidates {
            input.pins.extend(packages.iter().map(Package::pinned_requirement));
            chosen.extend(packages.iter().map(|package| &package.name));
        }
        for (name, package) in &self.environment.present {
            let is_replaceable = package.kind == PresentKind::Preferred;
            let is_hidden =
                problem.build_layer.is_some_and(|layer| !self.is_visible_to(package, layer));
            if is_hidden || is_replaceable && chosen.contains(name) {
                continue;
            }
            input.present.insert(name.clone());
            if is_replaceable && matches!(problem.candidates, Candidates::Preferring(_)) {
                input.prefer(name, &package.version);
            } else {
                input.fixed.insert(name.clone());
            }
        }
        if let Candidates::Preferring(packages) = problem.candidates {
            for package in packages {
                input.prefer(&package.name, &package.version);
            }
        }
        input
    }

    /// Returns the installed packages that `solution` would leave with a requirement unsatisfied.
    fn broken_by(&self, solution: &[PylockPackage]) -> Vec<String> {
        let Environment { python, present, .. } = &self.environment;
        let markers = marker_environment(&python.version);
        let find = |name: &str| solution.iter().find(|new| new.name == name);
        present
            .iter()
            .filter(|(name, package)| package.is_preinstalled() && find(name).is_none())
            .filter(|(_, package)| {
                package.satisfied_requirements(present, &markers).iter().any(|requirement| {
                    find(requirement.name.as_ref())
                        .is_some_and(|new| !is_satisfied_by(requirement, &new.version))
                })
            })
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Whether uv chose a package that is present, so that no wheel of it has to be installed.
    fn is_already_present(&self, chosen: &PylockPackage, input: &CompileInput) -> bool {
        if !input.present.contains(&chosen.name) {
            return false;
        }
        self.environment.present.get(&chosen.name).is_some_and(|package| match package.kind {
            PresentKind::Preferred => {
                normalize_version(&package.version) == chosen.version
                    && !self.has_option(PypiEntry::NoBinary(&chosen.name))
            }
            PresentKind::Fixed | PresentKind::Supplied => true,
            PresentKind::Built => false,
        })
    }
}

impl Solver for PypiSolver<'_> {
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>> {
        let (Candidates::Only(old) | Candidates::Preferring(old)) = problem.candidates;
        let old = old.iter().chain(problem.pinned);
        self.known.extend(old.map(|package| (package.path.clone(), package.clone())));
        let mut input = self.compile_input(problem);
        // An installed package that the solution breaks becomes a requirement of the next run.
        let mut solution = loop {
            let solution = self.pip_compile(&input)?;
            let count = input.requirements.len();
            if input.is_for_image {
                input.requirements.extend(self.broken_by(&solution));
            }
            if input.requirements.len() == count {
                break solution;
            }
        };
        solution.retain(|package| !self.is_already_present(package, &input));
        if let Some(package) = solution.iter().find(|package| package.version.is_empty()) {
            bail!("uv gave no version for `{}`", package.name);
        }
        let mut packages = Vec::new();
        for new in solution {
            let pinned = problem
                .pinned
                .iter()
                .find(|old| old.name == new.name && old.version == new.version);
            packages.push(match pinned {
                Some(pinned) => pinned.clone(),
                None => self.lock_package(new, &input)?,
            });
        }
        Ok(packages)
    }

    fn hidden_from_build(&self, layer: &str, requirements: &BTreeSet<String>) -> BTreeSet<String> {
        if !self.environment.visible_layers.contains_key(layer) {
            return BTreeSet::new();
        }
        let hidden = requirements.iter().filter(|requirement| {
            let package = self.environment.present.get(&Ecosystem::Pypi.package_name(requirement));
            package.is_some_and(|package| {
                package.kind == PresentKind::Preferred && !self.is_visible_to(package, layer)
            })
        });
        hidden.cloned().collect()
    }
}
