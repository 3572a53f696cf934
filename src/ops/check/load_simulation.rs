//! Starts every program, imports every Python module and opens every other library, on paper.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bstr::{BStr, BString, ByteSlice};

use super::alternatives::{Alternatives, Family};
use super::finding::{Finding, Level};
use super::loader::{Loader, Process};
use super::symbols::{Reach, Symbols};
use super::torch::Torch;
use super::{gpu_runtimes, site_compatibility};
use crate::base::image_path::{is_inside, join, split};
use crate::format::binary::Linkage;
use crate::image::Files;
use crate::recipe::spec::{Check, Site};

/// What is in these is for the linker or the debugger, and is never loaded.
const UNLOADED_FOLDERS: [&str; 3] = ["/stubs/", "/sysroot/", "lib/debug/"];
const PACKAGE_FOLDERS: [&str; 2] = ["/site-packages/", "/dist-packages/"];

/// How something comes to be loaded. The first to reach a library shows how it is meant to be used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Torch,
    Command,
    /// A Python module, or a library that needs torch's.
    Extension,
    /// A program off `PATH`, which some wrapper may prepare for.
    Helper,
    Plugin,
}

struct LoadSimulation<'a> {
    subject: &'a Files,
    site: Option<&'a Site>,
    loader: Loader<'a>,
    symbols: Symbols<'a>,
    /// Libraries by their file names and their own names.
    by_name: BTreeMap<&'a BStr, Vec<&'a BStr>>,
    /// The module `_C` of each torch.
    torches: Vec<&'a BStr>,
    /// What Python has loaded before an extension: by its packages' folder, and with or without torch.
    pythons: BTreeMap<(BString, bool), Process>,
    /// From each library to the first thing that loaded it.
    loaded: BTreeMap<BString, &'a BStr>,
    alternatives: Alternatives<'a>,
    findings: Vec<Finding>,
}

/// The faults, and each torch that it imported.
pub fn judge(subject: &Files, site: Option<&Site>) -> Result<(Vec<Finding>, Vec<Torch>)> {
    let commands = commands(subject);
    let (mut roots, mut by_name) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (path, facts) in &subject.binaries {
        let is_unloaded = UNLOADED_FOLDERS.iter().any(|folder| path.contains_str(folder));
        let Some(linkage) = facts.linkage.as_ref().filter(|_| !is_unloaded) else { continue };
        let path = path.as_bstr();
        roots.push((role(path, linkage, commands.contains(path) || subject.is_one_file), path));
        for name in linkage.soname.iter().map(|it| it.as_bstr()).chain([split(path).1]) {
            by_name.entry(name).or_default().push(path);
        }
    }
    roots.sort();
    let mut simulation = LoadSimulation {
        subject,
        site,
        loader: Loader::new(subject),
        symbols: Symbols::new(subject),
        by_name,
        torches: roots.iter().filter(|it| it.0 == Role::Torch).map(|it| it.1).collect(),
        pythons: BTreeMap::new(),
        loaded: BTreeMap::new(),
        alternatives: Alternatives::default(),
        findings: Vec::new(),
    };
    let mut torches = Vec::new();
    for (role, path) in roots {
        if role != Role::Plugin || !simulation.loaded.contains_key(path) {
            let process = simulation.start(role, path)?;
            if role == Role::Torch {
                torches.push(Torch::new(subject, path, &process));
            }
        }
    }
    simulation.alternatives.excuse(&mut simulation.findings);
    simulation.findings.extend(gpu_runtimes::copies(subject, &simulation.loaded));
    let judge =
        site.map(|site| site_compatibility::Judge { subject, loader: &simulation.loader, site });
    simulation.findings.extend(judge.iter().flat_map(site_compatibility::Judge::whole_image));
    Ok((simulation.findings, torches))
}

/// The real paths of the files on `PATH`.
fn commands(subject: &Files) -> BTreeSet<BString> {
    let on_path = subject.folders_in("PATH").into_iter().flat_map(|folder| {
        let names = subject.tree.follow(&folder).into_iter().flat_map(|it| it.children.keys());
        names.filter_map(move |name| subject.find_file(&join(&folder, name)))
    });
    on_path.collect()
}

fn role(path: &BStr, linkage: &Linkage, is_command: bool) -> Role {
    let is_program = linkage.interpreter.is_some() && linkage.soname.is_none();
    match (is_program, is_command) {
        (true, true) => Role::Command,
        (true, false) => Role::Helper,
        _ if linkage.is_python_module && path.contains_str("/torch/_C.") => Role::Torch,
        _ if linkage.is_python_module
            || needs_torch(linkage) && !path.contains_str("/torch/lib/") =>
        {
            Role::Extension
        }
        _ => Role::Plugin,
    }
}

fn needs_torch(linkage: &Linkage) -> bool {
    linkage.needed.iter().any(|name| name.starts_with(b"libtorch") || name.starts_with(b"libc10"))
}

/// The folder of Python packages that `path` lies in.
fn packages_folder(path: &BStr) -> Option<&BStr> {
    let end = |folder: &&str| Some(path.rfind(folder)? + folder.len() - 1);
    Some(path[..PACKAGE_FOLDERS.iter().find_map(end)?].as_bstr())
}

impl<'a> LoadSimulation<'a> {
    fn start(&mut self, role: Role, path: &'a BStr) -> Result<Process> {
        let Some(object) = self.loader.open(path) else { return Ok(Process::default()) };
        let linkage = object.linkage();
        let packages = packages_folder(path);
        let (mut process, reach) = match role {
            Role::Command => (Process::default(), Reach::Process),
            Role::Torch | Role::Extension => {
                let reach = if linkage.is_python_module { Reach::Image } else { Reach::Versioned };
                (self.python(path, role == Role::Extension && needs_torch(linkage)), reach)
            }
            Role::Helper | Role::Plugin => (Process::default(), Reach::Versioned),
        };
        let first = process.objects.len();
        let first_missing = process.missing.len();
        let level = self.level(role, path, linkage);
        // Python packages load their neighbours' libraries by hand, and a plug-in's host its own.
        let scope = match role {
            Role::Command => None,
            Role::Torch | Role::Extension => packages.or(Some(split(path).0)),
            Role::Helper | Role::Plugin => Some("".into()),
        };
        if role == Role::Torch {
            self.load_torch_s_dependencies(&mut process, path);
        }
        let family = match role {
            Role::Command | Role::Helper => Family::of_program(path, linkage),
            Role::Extension if linkage.is_python_module => Family::of_module(path),
            _ => None,
        };
        // To pick a module, its package has opened the library, and looked in the environment first.
        let in_environment = |name: &BStr| {
            let (prefix, _) = path.rsplit_once_str("/lib/python")?;
            let is_picked = matches!(family, Some(Family::Module(_))) && prefix != b"usr";
            self.subject.find_file(&[prefix, b"/lib/", name].concat()).filter(|_| is_picked)
        };
        self.loader.load(&mut process, object.clone(), |name| {
            self.elsewhere(name, scope?, path).or_else(|| in_environment(name))
        });

        let first_finding = self.findings.len();
        for (asker, name) in &process.missing[first_missing..] {
            let finding =
                self.missing(level, process.objects[*asker].0.path.as_bstr(), name.as_bstr());
            self.findings.push(finding);
        }
        if let Some(loader) =
            linkage.interpreter.as_ref().filter(|it| self.subject.find_file(it).is_none())
        {
            self.findings.push(self.subject.finding(level, Check::MissingLibrary, path).says(
                format!("needs the loader `{loader}`, which is not there"),
                "use a base with the C library that it was built for",
            ));
        }
        self.findings.extend(self.symbols.judge(&process, first, level, reach)?);
        if let Some(site) = self.site {
            let judge =
                site_compatibility::Judge { subject: self.subject, loader: &self.loader, site };
            self.findings.extend(judge.bypasses(&process, first, level));
        }
        // Packages also bring commands that few people use, such as Tk's, which needs X11.
        let is_optional = || {
            role == Role::Command
                && !split(path).1.starts_with(b"python")
                && !self.subject.is_one_file
                && self.subject.is_from_vendor(path)
        };
        if self.findings.len() > first_finding && is_optional() {
            self.findings[first_finding..]
                .iter_mut()
                .for_each(|it| it.level = it.level.max(Level::Warning));
        }
        if let Some(family) = family {
            self.alternatives.add(family, path, first_finding..self.findings.len());
        }
        for (object, _) in &process.objects[first..] {
            self.loaded.entry(object.path.clone()).or_insert(path);
        }
        Ok(process)
    }

    /// Packages ship optional parts whose libraries only some users have. They lie deep inside.
    fn level(&self, role: Role, path: &BStr, linkage: &Linkage) -> Level {
        let is_near_top =
            packages_folder(path).is_some_and(|it| path[it.len()..].find_iter("/").count() <= 2);
        let is_essential = match role {
            Role::Torch | Role::Command => true,
            Role::Extension => {
                linkage.is_python_module && is_near_top || self.subject.is_scripted(path)
            }
            Role::Helper | Role::Plugin => false,
        };
        // `import torch` needs only `_C`. The modules beside it serve features with packages of their own.
        let is_torch_feature = role == Role::Extension
            && !self.subject.is_one_file
            && self.torches.iter().any(|torch| split(torch).0 == split(path).0);
        match role {
            _ if is_torch_feature => Level::Note,
            _ if is_essential || self.subject.is_one_file => Level::Error,
            Role::Helper | Role::Plugin if !self.subject.is_scripted(path) => Level::Note,
            _ => Level::Warning,
        }
    }

    /// The interpreter that imports the module at `path`, with torch imported if need be.
    fn python(&mut self, path: &BStr, with_torch: bool) -> Process {
        let folder = packages_folder(path).unwrap_or(split(path).0);
        let key = (BString::from(folder), with_torch);
        if let Some(process) = self.pythons.get(&key) {
            return process.clone();
        }
        let beside = path.rsplit_once_str("/lib/python").and_then(|(prefix, rest)| {
            let version = rest.split_str("/").next()?;
            self.subject.find_file(&[prefix, b"/bin/python", version].concat())
        });
        let mut process = Process::default();
        if let Some(python) = beside
            .or_else(|| self.subject.find_program("python3"))
            .and_then(|it| self.loader.open(&it))
        {
            self.loader.load(&mut process, python, |_| None);
        }
        if let Some(torch) = nearest(&self.torches, path).filter(|_| with_torch) {
            self.load_torch_s_dependencies(&mut process, torch);
            self.load_among_packages(&mut process, torch);
        }
        self.pythons.entry(key).or_insert(process).clone()
    }

    /// `import torch` opens this first, and with it CUDA's or ROCm's libraries.
    fn load_torch_s_dependencies(&self, process: &mut Process, module: &BStr) {
        self.load_among_packages(
            process,
            join(split(module).0, b"lib/libtorch_global_deps.so").as_bstr(),
        );
    }

    fn load_among_packages(&self, process: &mut Process, path: &BStr) {
        if let Some(object) = self.loader.open(path) {
            self.loader
                .load(process, object, |name| self.elsewhere(name, packages_folder(path)?, path));
        }
    }

    /// A library called `name` somewhere in `folder`, as near to `asker` as can be.
    fn elsewhere(&self, name: &BStr, folder: &BStr, asker: &BStr) -> Option<BString> {
        let inside =
            self.by_name.get(name)?.iter().filter(|it| folder.is_empty() || is_inside(it, folder));
        nearest(&inside.copied().collect::<Vec<_>>(), asker).map(BString::from)
    }

    fn missing(&self, level: Level, path: &BStr, name: &BStr) -> Finding {
        let remedy = match self.elsewhere(name, "".into(), path) {
            Some(found) => format!("it lies in `/{}`: add that to `LD_LIBRARY_PATH`, or link with that RUNPATH", split(&found).0),
            None if self.subject.is_scripted(path) => {
                "add the package that has it to the layer's `deb` or `conda`, or its layer to `needs`".into()
            }
            None => "install the package that has it".into(),
        };
        let finding = self.subject.finding(level, Check::MissingLibrary, path);
        finding.says(format!("needs `{name}`, which the loader will not find"), remedy)
    }
}

fn nearest<'a>(paths: &[&'a BStr], to: &BStr) -> Option<&'a BStr> {
    paths
        .iter()
        .copied()
        .max_by_key(|path| path.iter().zip(to.iter()).take_while(|(a, b)| a == b).count())
}
