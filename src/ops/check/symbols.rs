//! Whether what a process has loaded fits together: symbol versions, and the symbols themselves.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bstr::{BString, ByteSlice};

use super::finding::{Finding, Level};
use super::loader::{Object, Process};
use crate::format::binary::{Import, imported_names};
use crate::image::Files;
use crate::recipe::spec::Check;

/// The namespaces `c10`, `at`, `torch` and `caffe2`, as they are mangled.
const TORCH_NAMESPACES: [&str; 4] = ["3c10", "2at", "5torch", "6caffe2"];

/// Where a symbol that nothing in the process defines could still come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// Nowhere: it is a program.
    Process,
    /// Any library of the image, which Python may have opened before.
    Image,
    /// An unknown host program, unless its version ties it to a library.
    Versioned,
}

pub struct Symbols<'a> {
    subject: &'a Files,
    /// Objects with no fault, each with the libraries that it got.
    sound: BTreeSet<(BString, Vec<BString>, Reach)>,
}

impl<'a> Symbols<'a> {
    pub fn new(subject: &'a Files) -> Self {
        Self { subject, sound: BTreeSet::new() }
    }

    /// Judges the objects from position `first` on.
    pub fn judge(
        &mut self,
        process: &Process,
        first: usize,
        level: Level,
        reach: Reach,
    ) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for (object, _) in &process.objects[first..] {
            let libraries = object.linkage().needed.iter().filter_map(|name| process.named(name));
            let setting =
                (object.path.clone(), libraries.map(|it| it.path.clone()).collect(), reach);
            if self.sound.contains(&setting) {
                continue;
            }
            let mut faults = self.versions(process, object, level);
            // A missing library or version explains every symbol that it would have brought.
            if faults.is_empty() {
                let reach = if process.missing.is_empty() { reach } else { Reach::Versioned };
                faults.extend(self.undefined(process, object, level, reach)?);
            }
            if faults.is_empty() && process.missing.is_empty() {
                self.sound.insert(setting);
            }
            findings.extend(faults);
        }
        Ok(findings)
    }

    fn versions(&self, process: &Process, object: &Object, level: Level) -> Vec<Finding> {
        let mut lacking: BTreeMap<_, (_, Vec<_>)> = BTreeMap::new();
        for (name, version) in object.linkage().needed_versions.values() {
            // A library with no versions at all satisfies the loader.
            let lacks = |it: &&Object| {
                let defined = &it.linkage().defined_versions;
                !defined.is_empty() && !defined.contains(version)
            };
            if let Some(library) = process.named(name).filter(lacks) {
                lacking.entry(name).or_insert((library, Vec::new())).1.push(version.to_string());
            }
        }
        let finding = |(name, (library, versions)): (_, (&Object, Vec<String>))| {
            self.subject.finding(level, Check::SymbolVersion, object.path.as_bstr()).says(
                format!(
                    "needs {} of `{name}`, and `/{}` lacks that",
                    versions.join(", "),
                    library.path
                ),
                format!("use a newer `{name}`, or build it against this one"),
            )
        };
        lacking.into_iter().map(finding).collect()
    }

    fn undefined(
        &self,
        process: &Process,
        object: &Object,
        level: Level,
        reach: Reach,
    ) -> Result<Option<Finding>> {
        let linkage = object.linkage();
        let library_of =
            |import: &Import| process.named(&linkage.needed_versions.get(&import.version)?.0);
        let has_torch = process.named(&"libc10.so".into()).is_some()
            && process
                .missing
                .iter()
                .all(|(_, name)| !name.starts_with(b"libtorch") && !name.starts_with(b"libc10"));
        let is_undefined = |import: &&Import| {
            (reach != Reach::Versioned || has_torch || library_of(import).is_some())
                && !library_of(import)
                    .into_iter()
                    .chain(process.objects.iter().map(|it| &*it.0))
                    .any(|it| it.linkage().exports(**import))
        };
        let undefined: Vec<_> = linkage.imports.iter().filter(is_undefined).collect();
        if undefined.is_empty() {
            return Ok(None);
        }
        let hashes = undefined.iter().map(|import| import.hash).collect();
        let names = self
            .subject
            .with_file(&object.path, |file| imported_names(file, &hashes))?
            .unwrap_or_default();
        let named =
            undefined.into_iter().filter_map(|import| Some((import, names.get(&import.hash)?)));
        let (of_torch, others): (Vec<_>, Vec<_>) = named.partition(|(_, name)| is_of_torch(name));

        let finding = |level, check| self.subject.finding(level, check, object.path.as_bstr());
        if let Some((_, name)) = of_torch.first().filter(|_| has_torch) {
            let is_about_strings =
                of_torch.iter().all(|(_, it)| it.contains("cxx11") || it.contains("Ss"));
            let cause =
                if is_about_strings { "another `_GLIBCXX_USE_CXX11_ABI`" } else { "another torch" };
            return Ok(Some(finding(Level::Error, Check::TorchAbi).says(
                format!("was built for {cause}: this torch lacks `{name}`{}", and_more(of_torch.len())),
                "build it against this torch, with `pip install --no-build-isolation`, or take a wheel for it",
            )));
        }
        let is_lost = |(import, name): &(&Import, &String)| match reach {
            _ if library_of(import).is_some() => true,
            _ if is_given(name) => false,
            Reach::Process => true,
            Reach::Image => !self.is_defined_anywhere(**import),
            Reach::Versioned => false,
        };
        let lost: Vec<_> = others.into_iter().filter(is_lost).collect();
        Ok(lost.first().map(|(import, name)| {
            let place = library_of(import)
                .map_or("no library defines".into(), |it| format!("`/{}` lacks", it.path));
            finding(level, Check::MissingSymbol).says(
                format!("needs `{name}`{}, which {place}", and_more(lost.len())),
                "use the versions of its libraries that it was built against",
            )
        }))
    }

    fn is_defined_anywhere(&self, import: Import) -> bool {
        self.subject
            .binaries
            .values()
            .filter_map(|it| it.linkage.as_ref())
            .any(|it| it.exports(import))
    }
}

/// Python's own symbols and the driver's, whose files may not be there to ask.
fn is_given(symbol: &str) -> bool {
    let is_of_driver = |prefix| {
        symbol.strip_prefix(prefix).is_some_and(|it: &str| it.starts_with(char::is_uppercase))
    };
    symbol.trim_start_matches('_').starts_with("Py") || ["cu", "nvml"].into_iter().any(is_of_driver)
}

fn is_of_torch(symbol: &str) -> bool {
    let name = symbol.strip_prefix("_Z").map(|it| it.trim_start_matches(char::is_uppercase));
    name.is_some_and(|name| TORCH_NAMESPACES.iter().any(|namespace| name.starts_with(namespace)))
        || symbol.starts_with("aoti_torch_")
}

fn and_more(count: usize) -> String {
    if count > 1 { format!(" and {} more", count - 1) } else { String::new() }
}
