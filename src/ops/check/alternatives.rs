//! Builds of one thing that lie side by side, of which one is picked as it starts. The others need
//! libraries that the image has no reason to hold.

use std::collections::BTreeMap;
use std::ops::Range;

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use crate::base::image_path::{join, split};
use crate::format::binary::Linkage;
use crate::recipe::spec::Check;

/// How the tags start that Python itself puts into a module's file name.
const ABI_TAGS: [&str; 4] = ["abi3", "cpython-", "graalpy", "pypy"];

/// What alternatives have in common: their path, less the part that tells them apart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    /// Such as mpi4py's `MPI.mpich.abi3.so` and `MPI.openmpi.abi3.so`.
    Module(BString),
    /// Such as `cuda-gdb-python3.11-tui` and `cuda-gdb-python3.12-tui`.
    PerPython(BString),
}

impl Family {
    pub fn of_module(path: &BStr) -> Option<Self> {
        let (folder, name) = split(path);
        let (module, rest) = name.split_once_str(".")?;
        let (tag, suffix) = rest.split_once_str(".")?;
        let is_pythons_own = ABI_TAGS.iter().any(|start| tag.starts_with(start.as_bytes()));
        (!is_pythons_own && suffix.ends_with(b"so"))
            .then(|| Self::Module(join(folder, &[module, b".", suffix].concat())))
    }

    pub fn of_program(path: &BStr, linkage: &Linkage) -> Option<Self> {
        let (folder, name) = split(path);
        let library = linkage.needed.iter().find_map(|name| name.strip_prefix(b"libpython"))?;
        let version = library.split_once_str(".so")?.0.trim_end_with(char::is_alphabetic);
        let (before, after) = name
            .split_once_str(version)
            .or_else(|| name.split_once_str(&version.replace(".", "")))?;
        // Each Python itself is there to be used.
        (before != b"python").then(|| Self::PerPython(join(folder, &[before, after].concat())))
    }
}

/// Each family's members, with the positions of the findings that starting each gave.
#[derive(Default)]
pub struct Alternatives<'a>(BTreeMap<Family, Vec<(&'a BStr, Range<usize>)>>);

impl<'a> Alternatives<'a> {
    pub fn add(&mut self, family: Family, path: &'a BStr, findings: Range<usize>) {
        self.0.entry(family).or_default().push((path, findings));
    }

    /// Turns the faults of those that nobody would pick into notes.
    pub fn excuse(&self, findings: &mut [Finding]) {
        for (family, members) in self.0.iter().filter(|(_, members)| members.len() > 1) {
            // To get past a site's library is a fault, but one of a module that loads.
            let loads = |faults: &Range<usize>| {
                findings[faults.clone()].iter().all(|finding| finding.check == Check::HostLibrary)
            };
            let (sound, faulty): (Vec<_>, Vec<_>) =
                members.iter().partition(|(_, faults)| loads(faults));
            let excuse = match (family, sound.first()) {
                (Family::Module(_), None) => continue,
                (Family::Module(_), Some((path, _))) => {
                    format!("none is needed, since the package can pick `{}`", split(path).1)
                }
                // cuda-gdb falls back on a build without Python, so none of them need start.
                (Family::PerPython(_), _) => {
                    "none is needed, unless you use the program with this very Python".into()
                }
            };
            for (_, faults) in faulty {
                for finding in &mut findings[faults.clone()] {
                    finding.level = Level::Note;
                    finding.remedy.clone_from(&excuse);
                }
            }
        }
    }
}
