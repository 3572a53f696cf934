//! Recognises alternative builds of one thing, of which only one is picked at run time. The others
//! need libraries that the image has no reason to hold, so their findings become notes.

use std::collections::BTreeMap;
use std::ops::Range;

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use crate::base::image_path::{join, split};
use crate::format::binary::Linkage;
use crate::recipe::spec::Check;

/// The prefixes of the tags that Python itself puts into a module's file name.
const ABI_TAGS: [&str; 4] = ["abi3", "cpython-", "graalpy", "pypy"];

/// What alternatives have in common: their path, less the part that tells them apart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    /// Builds of a Python module, such as mpi4py's `MPI.mpich.abi3.so` and `MPI.openmpi.abi3.so`.
    Module(BString),
    /// Builds of a program, such as `cuda-gdb-python3.11-tui` and `cuda-gdb-python3.12-tui`.
    PerPython(BString),
}

impl Family {
    pub fn from_module(path: &BStr) -> Option<Self> {
        let (folder, name) = split(path);
        let (module, rest) = name.split_once_str(".")?;
        let (tag, suffix) = rest.split_once_str(".")?;
        let is_abi_tag = ABI_TAGS.iter().any(|prefix| tag.starts_with(prefix.as_bytes()));
        (!is_abi_tag && suffix.ends_with(b"so"))
            .then(|| Self::Module(join(folder, &[module, b".", suffix].concat())))
    }

    pub fn from_program(path: &BStr, linkage: &Linkage) -> Option<Self> {
        let (folder, name) = split(path);
        let library = linkage.needed.iter().find_map(|name| name.strip_prefix(b"libpython"))?;
        let (version, _) = library.split_once_str(".so")?;
        let version = version.trim_end_with(char::is_alphabetic);
        let (before, after) = name
            .split_once_str(version)
            .or_else(|| name.split_once_str(&version.replace(".", "")))?;
        // Interpreters of several versions are no alternatives: each of them is meant to be used.
        (before != b"python").then(|| Self::PerPython(join(folder, &[before, after].concat())))
    }
}

struct Member<'a> {
    path: &'a BStr,
    /// The indices of the findings that loading it gave.
    findings: Range<usize>,
}

#[derive(Default)]
pub struct Alternatives<'a> {
    families: BTreeMap<Family, Vec<Member<'a>>>,
}

impl<'a> Alternatives<'a> {
    pub fn add(&mut self, family: Family, path: &'a BStr, findings: Range<usize>) {
        self.families.entry(family).or_default().push(Member { path, findings });
    }

    /// Turns the findings of the builds that would not be picked into notes.
    pub fn downgrade_unused(&self, findings: &mut [Finding]) {
        for (family, members) in self.families.iter().filter(|(_, members)| members.len() > 1) {
            // A module that bypasses a site's library has a finding, but it still loads.
            let (working, broken): (Vec<_>, Vec<_>) = members.iter().partition(|member| {
                let own_findings = &findings[member.findings.clone()];
                own_findings.iter().all(|finding| finding.check == Check::HostLibrary)
            });
            let remedy = match (family, working.first()) {
                (Family::Module(_), None) => continue,
                (Family::Module(_), Some(member)) => {
                    let (_, name) = split(member.path);
                    format!("none is needed, since the package can pick `{name}`")
                }
                // cuda-gdb falls back on a build without Python, so none of them need start.
                (Family::PerPython(_), _) => {
                    "none is needed, unless you use the program with this very Python".into()
                }
            };
            for member in broken {
                for finding in &mut findings[member.findings.clone()] {
                    finding.level = Level::Note;
                    finding.remedy.clone_from(&remedy);
                }
            }
        }
    }
}
