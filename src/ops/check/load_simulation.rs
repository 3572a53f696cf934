//! Simulates starting every program, importing every Python module and opening every other library.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bstr::{BStr, BString, ByteSlice};

use super::alternative_builds::{Alternatives, Family};
use super::finding::{Finding, Level};
use super::gpu_runtimes;
use super::library_search::{Loader, Process};
use super::site_compatibility::SiteChecker;
use super::symbols::{SymbolChecker, SymbolScope};
use super::torch_vendor::{Torch, is_torch_library};
use crate::base::image_path::{is_inside, join, split};
use crate::format::binary::Linkage;
use crate::image::Files;
use crate::recipe::spec::{Check, Site};

/// The files in these folders are for the linker or the debugger, and are never loaded.
const UNLOADED_FOLDERS: [&str; 3] = ["/stubs/", "/sysroot/", "lib/debug/"];
const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];

/// How a binary comes to be loaded. Binaries are loaded in this order, and the first one that needs a
/// library shows how that library is meant to be used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// The module `_C` of torch.
    Torch,
    /// A program on `PATH`.
    Command,
    /// A Python module, or a library that needs torch's libraries.
    Extension,
    /// A program that is not on `PATH`. Some wrapper may set up its environment.
    Helper,
    /// Any other library, which an unknown program may open.
    Plugin,
}

struct LoadSimulation<'a> {
    files: &'a Files,
    site: Option<&'a Site>,
    loader: Loader<'a>,
    symbols: SymbolChecker<'a>,
    /// The paths of the binaries, by file name and by soname.
    by_name: BTreeMap<&'a BStr, Vec<&'a BStr>>,
    /// The module `_C` of each torch.
    torch_modules: Vec<&'a BStr>,
    /// What Python has loaded before it imports an extension, by the folder of its packages and by
    /// whether torch is imported.
    pythons: BTreeMap<(BString, bool), Process>,
    /// Maps each library to the first binary that loaded it.
    first_users: BTreeMap<BString, &'a BStr>,
    alternatives: Alternatives<'a>,
    findings: Vec<Finding>,
}

/// Returns the findings, and each torch that was imported.
pub fn run(files: &Files, site: Option<&Site>) -> Result<(Vec<Finding>, Vec<Torch>)> {
    let commands = commands(files);
    let mut roots = Vec::new();
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for (path, binary_info) in &files.binaries {
        let Some(linkage) = &binary_info.linkage else { continue };
        if UNLOADED_FOLDERS.iter().any(|folder| path.contains_str(folder)) {
            continue;
        }
        let path = path.as_bstr();
        roots.push((Role::new(path, linkage, commands.contains(path) || files.is_one_file), path));
        if let Some(soname) = &linkage.soname {
            by_name.entry(soname.as_bstr()).or_default().push(path);
        }
        let (_, file_name) = split(path);
        by_name.entry(file_name).or_default().push(path);
    }
    roots.sort();
    let torch_modules =
        roots.iter().filter(|(role, _)| *role == Role::Torch).map(|(_, path)| *path).collect();
    let mut simulation = LoadSimulation {
        files,
        site,
        loader: Loader::new(files),
        symbols: SymbolChecker::new(files),
        by_name,
        torch_modules,
        pythons: BTreeMap::new(),
        first_users: BTreeMap::new(),
        alternatives: Alternatives::default(),
        findings: Vec::new(),
    };
    let mut torches = Vec::new();
    for (role, path) in roots {
        if role == Role::Plugin && simulation.first_users.contains_key(path) {
            continue;
        }
        let process = simulation.load(role, path)?;
        if role == Role::Torch {
            torches.push(Torch::new(files, path, &process));
        }
    }
    let LoadSimulation { loader, first_users, alternatives, mut findings, .. } = simulation;
    alternatives.downgrade_unused(&mut findings);
    findings.extend(gpu_runtimes::check_copies(files, &first_users));
    if let Some(site) = site {
        findings.extend(SiteChecker { files, loader: &loader, site }.check_image());
    }
    Ok((findings, torches))
}

/// The real paths of the files on `PATH`.
fn commands(files: &Files) -> BTreeSet<BString> {
    let mut commands = BTreeSet::new();
    for folder in files.search_path("PATH") {
        let names = files.names_in(&folder);
        commands.extend(names.filter_map(|name| files.find_file(&join(&folder, name))));
    }
    commands
}

impl Role {
    fn new(path: &BStr, linkage: &Linkage, is_command: bool) -> Self {
        let is_program = linkage.interpreter.is_some() && linkage.soname.is_none();
        if is_program {
            if is_command { Self::Command } else { Self::Helper }
        } else if linkage.is_python_module {
            if path.contains_str("/torch/_C.") { Self::Torch } else { Self::Extension }
        } else if needs_torch(linkage) && !path.contains_str("/torch/lib/") {
            Self::Extension
        } else {
            Self::Plugin
        }
    }
}

fn needs_torch(linkage: &Linkage) -> bool {
    linkage.needed.iter().any(|name| is_torch_library(name))
}

/// The folder of Python packages that `path` is in.
fn packages_folder(path: &BStr) -> Option<&BStr> {
    let end =
        PACKAGE_FOLDERS.iter().find_map(|folder| Some(path.rfind(folder)? + folder.len() - 1))?;
    Some(path[..end].as_bstr())
}

fn parent(path: &BStr) -> &BStr {
    let (folder, _) = split(path);
    folder
}

impl<'a> LoadSimulation<'a> {
    /// Loads the binary at `path` as its role demands, and records the findings.
    fn load(&mut self, role: Role, path: &'a BStr) -> Result<Process> {
        let Some(object) = self.loader.open(path) else { return Ok(Process::default()) };
        let linkage = object.linkage();
        let mut process = match role {
            Role::Torch => self.python(path, false),
            Role::Extension => self.python(path, needs_torch(linkage)),
            Role::Command | Role::Helper | Role::Plugin => Process::default(),
        };
        let first_object = process.loaded.len();
        let first_missing = process.missing.len();
        let first_finding = self.findings.len();
        let family = match role {
            Role::Command | Role::Helper => Family::from_program(path, linkage),
            Role::Extension if linkage.is_python_module => Family::from_module(path),
            _ => None,
        };
        if role == Role::Torch {
            self.load_torch_dependencies(&mut process, path);
        }
        self.loader.load(&mut process, object.clone(), |name| {
            self.find_preloaded(name, role, path, family.as_ref())
        });

        let level = self.level(role, path, linkage);
        for library in &process.missing[first_missing..] {
            let user = process.loaded[library.needed_by].object.path.as_bstr();
            self.findings.push(self.missing_library(level, user, library.name.as_bstr()));
        }
        self.findings.extend(self.missing_interpreter(level, path, linkage));
        let scope = match role {
            Role::Command => SymbolScope::Process,
            Role::Torch | Role::Extension if linkage.is_python_module => SymbolScope::Image,
            _ => SymbolScope::UnknownHost,
        };
        self.findings.extend(self.symbols.check(&process, first_object, level, scope)?);
        if let Some(site) = self.site {
            let checker = SiteChecker { files: self.files, loader: &self.loader, site };
            self.findings.extend(checker.check_rpaths(&process, first_object, level));
        }

        let new_findings = first_finding..self.findings.len();
        if !new_findings.is_empty() && role == Role::Command && self.is_optional_command(path) {
            for finding in &mut self.findings[first_finding..] {
                if finding.level == Level::Error {
                    finding.level = Level::Warning;
                }
            }
        }
        if let Some(family) = family {
            self.alternatives.add(family, path, new_findings);
        }
        for object in process.objects_from(first_object) {
            self.first_users.entry(object.path.clone()).or_insert(path);
        }
        Ok(process)
    }

    /// Finds a library that the loader would miss, but that may have been opened before the binary at
    /// `path`: Python packages open their neighbours' libraries by hand, and a plugin's host has its own.
    fn find_preloaded(
        &self,
        name: &BStr,
        role: Role,
        path: &BStr,
        family: Option<&Family>,
    ) -> Option<BString> {
        let folder = match role {
            Role::Command => return None,
            Role::Torch | Role::Extension => packages_folder(path).unwrap_or(parent(path)),
            Role::Helper | Role::Plugin => "".into(),
        };
        if let Some(found) = self.find_under(folder, name, path) {
            return Some(found);
        }
        // To pick one of several modules, a package opens the library, and looks in its environment first.
        let (prefix, _) = path.rsplit_once_str("/lib/python")?;
        if matches!(family, Some(Family::Module(_))) && prefix != b"usr" {
            return self.files.find_file(&[prefix, b"/lib/", name].concat());
        }
        None
    }

    /// Packages also bring commands that few people use, such as Tk's, which needs X11.
    fn is_optional_command(&self, path: &BStr) -> bool {
        let (_, name) = split(path);
        !name.starts_with(b"python") && !self.files.is_one_file && self.files.is_from_vendor(path)
    }

    /// How severe it is if the binary at `path` does not load.
    fn level(&self, role: Role, path: &BStr, linkage: &Linkage) -> Level {
        if self.files.is_one_file {
            return Level::Error;
        }
        // `import torch` needs only `_C`. The modules beside it are for features with packages of their own.
        let is_beside_torch = self.torch_modules.iter().any(|torch| parent(torch) == parent(path));
        // Deep inside, packages ship optional parts whose libraries only some users have.
        let is_near_top = packages_folder(path)
            .is_some_and(|folder| path[folder.len()..].find_iter("/").count() <= 2);
        match role {
            Role::Torch | Role::Command => Level::Error,
            Role::Extension if is_beside_torch => Level::Note,
            Role::Extension if linkage.is_python_module && is_near_top => Level::Error,
            Role::Extension if self.files.is_from_script(path) => Level::Error,
            Role::Helper | Role::Plugin if !self.files.is_from_script(path) => Level::Note,
            Role::Extension | Role::Helper | Role::Plugin => Level::Warning,
        }
    }

    /// The process of the interpreter that imports the module at `path`.
    fn python(&mut self, path: &BStr, with_torch: bool) -> Process {
        let folder = packages_folder(path).unwrap_or(parent(path));
        let key = (BString::from(folder), with_torch);
        if let Some(process) = self.pythons.get(&key) {
            return process.clone();
        }
        let in_same_prefix = path.rsplit_once_str("/lib/python").and_then(|(prefix, rest)| {
            let version = rest.split_str("/").next()?;
            self.files.find_file(&[prefix, b"/bin/python", version].concat())
        });
        let mut process = Process::default();
        if let Some(program) = in_same_prefix.or_else(|| self.files.find_program("python3"))
            && let Some(python) = self.loader.open(&program)
        {
            self.loader.load(&mut process, python, |_| None);
        }
        if with_torch && let Some(torch) = nearest(self.torch_modules.iter().copied(), path) {
            self.load_torch_dependencies(&mut process, torch);
            self.load_among_packages(&mut process, torch);
        }
        self.pythons.insert(key, process.clone());
        process
    }

    /// `import torch` first opens a library that loads CUDA's or ROCm's libraries.
    fn load_torch_dependencies(&self, process: &mut Process, module: &BStr) {
        let path = join(parent(module), b"lib/libtorch_global_deps.so");
        self.load_among_packages(process, path.as_bstr());
    }

    fn load_among_packages(&self, process: &mut Process, path: &BStr) {
        if let Some(object) = self.loader.open(path) {
            let fallback = |name: &BStr| self.find_under(packages_folder(path)?, name, path);
            self.loader.load(process, object, fallback);
        }
    }

    /// Finds a library called `name` anywhere under `folder`, as near to `user` as possible.
    fn find_under(&self, folder: &BStr, name: &BStr, user: &BStr) -> Option<BString> {
        let candidates = self.by_name.get(name)?.iter().copied();
        let inside = candidates.filter(|path| folder.is_empty() || is_inside(path, folder));
        nearest(inside, user).map(BString::from)
    }

    fn missing_library(&self, level: Level, path: &BStr, name: &BStr) -> Finding {
        let remedy = match self.find_under("".into(), name, path) {
            Some(found) => format!(
                "it lies in `/{}`: add that to `LD_LIBRARY_PATH`, or link with that RUNPATH",
                parent(found.as_bstr())
            ),
            None if self.files.is_from_script(path) => {
                "add the package that has it to the layer's `deb` or `conda`, or its layer to `needs`".into()
            }
            None => "install the package that has it".into(),
        };
        let message = format!("needs `{name}`, which the loader will not find");
        Finding::new(self.files, level, Check::MissingLibrary, path, message, remedy)
    }

    fn missing_interpreter(&self, level: Level, path: &BStr, linkage: &Linkage) -> Option<Finding> {
        let interpreter = linkage.interpreter.as_ref()?;
        if self.files.find_file(interpreter).is_some() {
            return None;
        }
        Some(Finding::new(
            self.files,
            level,
            Check::MissingLibrary,
            path,
            format!("needs the loader `{interpreter}`, which is not there"),
            "use a base with the C library that it was built for",
        ))
    }
}

/// The one of `paths` that shares the longest prefix with `to`.
fn nearest<'a>(paths: impl Iterator<Item = &'a BStr>, to: &BStr) -> Option<&'a BStr> {
    paths.max_by_key(|path| path.iter().zip(to.iter()).take_while(|(a, b)| a == b).count())
}
