//! Chooses the Python packages that an installation needs, for the image's Python and never the host's.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::index::Index;
use super::locked_file::Chosen;
use super::metadata::{Metadata, is_met, normal_version};
use super::pip_compile::Question;
use super::uv::Uv;
use super::{Hold, Interpreter, Present, placeholder_wheel};
use crate::base::diagnostic::Diagnostic;
use crate::net::fetch::Fetcher;
use crate::packages::{Candidates, Problem, Solver};
use crate::recipe::lock::{Package, RepoRequest, Request};
use crate::recipe::spec::Ecosystem;
use crate::recipe::spec::python::{PypiEntry, marker_environment};
use crate::storage::scratch::Work;

/// All that a variant's answers depend on, beside its request.
pub struct Setting {
    pub python: Interpreter,
    pub present: BTreeMap<String, Present>,
    /// For each layer with a script, the layers that this sees, with itself.
    pub scripts: BTreeMap<String, BTreeSet<String>>,
    /// The packages of which a build must see the image's own copy.
    pub frameworks: Vec<String>,
    /// The asks as they were written. Where two pull in different ways, uv favours the earlier.
    pub order: Vec<String>,
    /// Of the sdists that have been read.
    pub sdists: Vec<Metadata>,
}

/// uv cannot tell what this sdist requires without running its code.
#[derive(Debug)]
pub struct NeedsMetadata {
    pub name: String,
    pub version: String,
}

pub struct Pypi<'a> {
    pub(super) fetcher: &'a Fetcher<'a>,
    pub(super) uv: Uv,
    pub(super) work: Work,
    pub(super) setting: Setting,
    pub(super) repos: BTreeMap<String, RepoRequest>,
    /// The image's asks that are options, and hold for all its layers.
    pub(super) options: BTreeSet<String>,
    pub(super) stand_ins: BTreeMap<String, PathBuf>,
    /// Every package that is known with its hash, by its path.
    pub(super) known: BTreeMap<String, Package>,
}

impl<'a> Pypi<'a> {
    pub fn open(
        fetcher: &'a Fetcher<'a>,
        work: Work,
        setting: Setting,
        request: &Request,
    ) -> Result<Self> {
        // uv cannot tie a dependency's dependency to an index. A first index with just those pages does.
        for (name, repo) in &request.repos {
            for project in &repo.packages {
                let (base, page) = Index::new(name, Some(repo)).page(fetcher, project)?;
                ensure!(
                    !page.is_empty(),
                    Diagnostic::bad_input(format!("the index `{name}` has no `{project}`"))
                        .hint("check its address and its `packages`")
                );
                let folder = work.path.join("tied").join(project);
                fs_err::create_dir_all(&folder)?;
                fs_err::write(
                    folder.join("index.html"),
                    format!("<base href=\"{base}\">\n{page}"),
                )?;
            }
        }
        let asks = request.layers.values().flat_map(|layer| &layer.asks);
        let is_option = |ask: &&String| {
            !matches!(PypiEntry::parse(ask), PypiEntry::Requirement(_) | PypiEntry::Constraint(_))
        };
        Ok(Self {
            fetcher,
            uv: Uv::open(fetcher, &setting.python, &work.path)?,
            stand_ins: placeholder_wheel::write_all(
                &setting.present,
                &setting.python,
                &work.path.join("present"),
            )?,
            options: asks.filter(is_option).cloned().collect(),
            repos: request.repos.clone(),
            known: BTreeMap::new(),
            work,
            setting,
        })
    }

    fn is_seen_by(&self, package: &Present, builder: &str) -> bool {
        let seen = self.setting.scripts.get(builder);
        package.layer.as_ref().is_none_or(|layer| seen.is_some_and(|seen| seen.contains(layer)))
    }

    fn question(&self, problem: &Problem<'_>) -> Question {
        let mut question =
            Question { is_for_image: problem.builder.is_none(), ..Question::default() };
        question.asks.extend(problem.asks.iter().cloned());
        let mut taken: BTreeSet<_> = problem.pinned.iter().map(|package| &package.name).collect();
        for package in problem.pinned {
            if problem.builder.is_none() {
                question.asks.insert(package.exactly());
            } else if self.setting.frameworks.contains(&package.name) {
                question.pins.push(package.exactly());
            }
            question.prefer(&package.name, &package.version);
        }
        if let Candidates::Only(packages) = problem.candidates {
            question.pins.extend(packages.iter().map(Package::exactly));
            taken.extend(packages.iter().map(|package| &package.name));
        }
        for (name, package) in &self.setting.present {
            let is_replaced = package.hold == Hold::Preferred && taken.contains(name);
            if is_replaced || problem.builder.is_some_and(|layer| !self.is_seen_by(package, layer))
            {
                continue;
            }
            question.present.insert(name.clone());
            if package.hold == Hold::Preferred
                && matches!(problem.candidates, Candidates::Preferring(_))
            {
                question.prefer(name, &package.version);
            } else {
                question.fixed.insert(name.clone());
            }
        }
        if let Candidates::Preferring(packages) = problem.candidates {
            for package in packages {
                question.prefer(&package.name, &package.version);
            }
        }
        question
    }

    /// The installed packages that `chosen` would leave with a requirement unmet.
    fn broken_by(&self, chosen: &[Chosen]) -> Vec<String> {
        let markers = marker_environment(&self.setting.python.version);
        let is_broken = |package: &Present| {
            package.met_requirements(&self.setting.present, &markers).iter().any(|requirement| {
                let new = chosen.iter().find(|new| new.name == requirement.name.as_ref());
                new.is_some_and(|new| !is_met(requirement, &new.version))
            })
        };
        let installed = self.setting.present.iter().filter(|(name, package)| {
            matches!(package.hold, Hold::Preferred | Hold::Fixed)
                && chosen.iter().all(|new| new.name != **name)
        });
        installed.filter(|(_, package)| is_broken(package)).map(|(name, _)| name.clone()).collect()
    }

    fn stays(&self, chosen: &Chosen, question: &Question) -> bool {
        let is_to_build = self.options.contains(&PypiEntry::NoBinary(&chosen.name).to_string());
        let package = self
            .setting
            .present
            .get(&chosen.name)
            .filter(|_| question.present.contains(&chosen.name));
        package.is_some_and(|package| match package.hold {
            Hold::Preferred => normal_version(&package.version) == chosen.version && !is_to_build,
            Hold::Fixed | Hold::Supplied => true,
            Hold::Built => false,
        })
    }
}

impl Solver for Pypi<'_> {
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>> {
        let (Candidates::Only(old) | Candidates::Preferring(old)) = problem.candidates;
        let old = old.iter().chain(problem.pinned);
        self.known.extend(old.map(|package| (package.path.clone(), package.clone())));
        let mut question = self.question(problem);
        let mut chosen = loop {
            let chosen = self.ask_uv(&question)?;
            let count = question.asks.len();
            question
                .asks
                .extend(self.broken_by(&chosen).into_iter().filter(|_| question.is_for_image));
            if question.asks.len() == count {
                break chosen;
            }
        };
        chosen.retain(|package| !self.stays(package, &question));
        if let Some(odd) = chosen.iter().find(|package| package.version.is_empty()) {
            bail!("uv gave no version for `{}`", odd.name);
        }
        let seen = |new: &Chosen| {
            problem.pinned.iter().find(|old| old.name == new.name && old.version == new.version)
        };
        let package = |new: Chosen| {
            seen(&new).map_or_else(|| self.package(new, &question), |old| Ok(old.clone()))
        };
        chosen.into_iter().map(package).collect()
    }

    fn unseen(&self, builder: &str, asks: &BTreeSet<String>) -> BTreeSet<String> {
        let is_unseen = |ask: &&String| {
            let package = self.setting.present.get(&Ecosystem::Pypi.package_in(ask));
            package.is_some_and(|package| {
                package.hold == Hold::Preferred && !self.is_seen_by(package, builder)
            })
        };
        asks.iter()
            .filter(|_| self.setting.scripts.contains_key(builder))
            .filter(is_unseen)
            .cloned()
            .collect()
    }
}

impl fmt::Display for NeedsMetadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the requirements of {} {} are not known", self.name, self.version)
    }
}

impl std::error::Error for NeedsMetadata {}
