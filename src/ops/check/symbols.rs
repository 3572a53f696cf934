//! Checks that what a process has loaded fits together: symbol versions, and the symbols themselves.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bstr::{BString, ByteSlice};

use super::finding::{Finding, Level};
use super::library_search::{Object, Process};
use super::torch_vendor::is_torch_library;
use crate::format::binary::{Import, imported_names};
use crate::image::Files;
use crate::recipe::spec::Check;

/// The namespaces `c10`, `at`, `torch` and `caffe2`, as they are mangled.
const TORCH_NAMESPACES: [&str; 4] = ["3c10", "2at", "5torch", "6caffe2"];

/// Where a symbol that nothing in the process defines could still come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SymbolScope {
    /// The object is a program, so the symbol can come from nowhere else.
    Process,
    /// The symbol can come from any library of the image, which Python may have opened before.
    Image,
    /// The symbol can come from an unknown host program, unless its version ties it to a library.
    UnknownHost,
}

pub struct SymbolChecker<'a> {
    files: &'a Files,
    /// The objects that passed already, each with the libraries that it got and its scope.
    passed: BTreeSet<(BString, Vec<BString>, SymbolScope)>,
}

impl<'a> SymbolChecker<'a> {
    pub fn new(files: &'a Files) -> Self {
        Self { files, passed: BTreeSet::new() }
    }

    /// Checks the objects of `process` from index `first` on.
    pub fn check(
        &mut self,
        process: &Process,
        first: usize,
        level: Level,
        scope: SymbolScope,
    ) -> Result<Vec<Finding>> {
        let is_complete = process.missing.is_empty();
        let mut findings = Vec::new();
        for object in process.objects_from(first) {
            let needed = object.linkage().needed.iter();
            let libraries = needed.filter_map(|name| Some(process.library(name)?.path.clone()));
            let key = (object.path.clone(), libraries.collect(), scope);
            if self.passed.contains(&key) {
                continue;
            }
            let mut problems = self.missing_versions(process, object, level);
            // A missing library or version explains every symbol that it would have brought.
            if problems.is_empty() {
                let scope = if is_complete { scope } else { SymbolScope::UnknownHost };
                problems.extend(self.undefined_symbols(process, object, level, scope)?);
            }
            if problems.is_empty() && is_complete {
                self.passed.insert(key);
            }
            findings.extend(problems);
        }
        Ok(findings)
    }

    fn missing_versions(&self, process: &Process, object: &Object, level: Level) -> Vec<Finding> {
        let mut missing = BTreeMap::new();
        for (name, version) in object.linkage().needed_versions.values() {
            let Some(library) = process.library(name) else { continue };
            let defined = &library.linkage().defined_versions;
            // A library with no versions at all satisfies the loader.
            if !defined.is_empty() && !defined.contains(version) {
                let (_, versions) = missing.entry(name).or_insert((library, Vec::new()));
                versions.push(version.to_string());
            }
        }
        let findings = missing.into_iter().map(|(name, (library, versions))| {
            let versions = versions.join(", ");
            Finding::new(
                self.files,
                level,
                Check::SymbolVersion,
                object.path.as_bstr(),
                format!("needs {versions} of `{name}`, and `/{}` lacks that", library.path),
                format!("use a newer `{name}`, or build it against this one"),
            )
        });
        findings.collect()
    }

    fn undefined_symbols(
        &self,
        process: &Process,
        object: &Object,
        level: Level,
        scope: SymbolScope,
    ) -> Result<Option<Finding>> {
        let linkage = object.linkage();
        // The version of a symbol names the library that must define it.
        let library_for = |import: &Import| {
            let (name, _) = linkage.needed_versions.get(&import.version)?;
            process.library(name)
        };
        let has_torch = has_complete_torch(process);
        let is_undefined = |import: &&Import| {
            let library = library_for(import);
            let can_tell = scope != SymbolScope::UnknownHost || has_torch || library.is_some();
            let defines = |other: &Object| other.linkage().exports(**import);
            can_tell
                && !library.is_some_and(|library| defines(library))
                && !process.objects().any(defines)
        };
        let undefined: Vec<_> = linkage.imports.iter().filter(is_undefined).collect();
        if undefined.is_empty() {
            return Ok(None);
        }
        // Only the hashes of symbols are kept, so their names must be read from the file.
        let hashes = undefined.iter().map(|import| import.hash).collect();
        let names = self
            .files
            .with_file(&object.path, |file| imported_names(file, &hashes))?
            .unwrap_or_default();
        let (from_torch, others): (Vec<_>, Vec<_>) = undefined
            .into_iter()
            .filter_map(|import| Some((import, names.get(&import.hash)?)))
            .partition(|(_, name)| is_torch_symbol(name));

        let path = object.path.as_bstr();
        if has_torch && let Some((_, name)) = from_torch.first() {
            let is_about_strings =
                from_torch.iter().all(|(_, name)| name.contains("cxx11") || name.contains("Ss"));
            let cause =
                if is_about_strings { "another `_GLIBCXX_USE_CXX11_ABI`" } else { "another torch" };
            let more = and_more(from_torch.len());
            return Ok(Some(Finding::new(
                self.files,
                Level::Error,
                Check::TorchAbi,
                path,
                format!("was built for {cause}: this torch lacks `{name}`{more}"),
                "build it against this torch, with `pip install --no-build-isolation`, or take a wheel for it",
            )));
        }
        let is_missing = |(import, name): &(&Import, &String)| match scope {
            _ if library_for(import).is_some() => true,
            _ if is_provided_at_run_time(name) => false,
            SymbolScope::Process => true,
            SymbolScope::Image => !self.is_defined_anywhere(**import),
            SymbolScope::UnknownHost => false,
        };
        let missing: Vec<_> = others.into_iter().filter(is_missing).collect();
        let Some((import, name)) = missing.first() else { return Ok(None) };
        let problem = match library_for(import) {
            Some(library) => format!("`/{}` lacks", library.path),
            None => "no library defines".into(),
        };
        Ok(Some(Finding::new(
            self.files,
            level,
            Check::MissingSymbol,
            path,
            format!("needs `{name}`{}, which {problem}", and_more(missing.len())),
            "use the versions of its libraries that it was built against",
        )))
    }

    fn is_defined_anywhere(&self, import: Import) -> bool {
        self.files
            .binaries
            .values()
            .filter_map(|binary_info| binary_info.linkage.as_ref())
            .any(|linkage| linkage.exports(import))
    }
}

/// Whether `process` has loaded torch, and none of torch's libraries is missing.
fn has_complete_torch(process: &Process) -> bool {
    process.library(&"libc10.so".into()).is_some()
        && !process.missing.iter().any(|library| is_torch_library(&library.name))
}

/// Whether `symbol` belongs to Python or to the driver, whose files may not be in the image.
fn is_provided_at_run_time(symbol: &str) -> bool {
    let is_from_driver = ["cu", "nvml"].into_iter().any(|prefix| {
        symbol.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(char::is_uppercase))
    });
    is_from_driver || symbol.trim_start_matches('_').starts_with("Py")
}

fn is_torch_symbol(symbol: &str) -> bool {
    let Some(mangled) = symbol.strip_prefix("_Z") else { return symbol.starts_with("aoti_torch_") };
    let name = mangled.trim_start_matches(char::is_uppercase);
    TORCH_NAMESPACES.iter().any(|namespace| name.starts_with(namespace))
}

fn and_more(count: usize) -> String {
    if count > 1 { format!(" and {} more", count - 1) } else { String::new() }
}
