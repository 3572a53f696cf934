//! Finds the package that made a file. No package lists the files that its install script writes.

use std::collections::BTreeSet;

use bstr::{BStr, BString, ByteSlice};

use crate::base::image_path::{join, split};
use crate::image::Files;
use crate::recipe::lock::Package;
use crate::recipe::plan::Action;
use crate::recipe::spec::CONDA_PREFIX;

const DPKG_INFO: &[u8] = b"var/lib/dpkg/info";

/// The packages of one step that run a script as they are installed.
pub struct InstallScripts(Vec<InstallScript>);

struct InstallScript {
    package: String,
    text: BString,
    /// The package's own files and folders, one on each line.
    listed: BString,
}

impl InstallScripts {
    /// `files` is the root after `action`. The scripts of earlier steps count too, since a Debian
    /// package can trigger them.
    pub fn new(action: &Action, files: &Files) -> Self {
        match action {
            Action::Deb(_) => Self(debian_scripts(files)),
            Action::Conda(packages) => Self(conda_scripts(packages, files)),
            _ => Self(Vec::new()),
        }
    }

    /// Returns the package that has `path`, or else those whose scripts most likely wrote it.
    pub fn packages_of(&self, path: &BStr, files: &Files) -> BTreeSet<String> {
        if self.0.is_empty() {
            return files.package(path).into_iter().map(String::from).collect();
        }
        let matching = |matches: &dyn Fn(&InstallScript) -> bool| {
            let scripts = self.0.iter().filter(|script| matches(script));
            let packages: BTreeSet<_> = scripts.map(|script| script.package.clone()).collect();
            (!packages.is_empty()).then_some(packages)
        };
        let owner = files.package(path).map(|owner| [owner.into()].into());
        // The nearest folder that a script names, or that its package has, says the most.
        let mut ancestors = std::iter::successors(Some(path), |path| Some(split(path).0))
            .take_while(|path| !path.is_empty());
        owner
            .or_else(|| {
                ancestors.find_map(|path| {
                    let in_prefix =
                        path.strip_prefix(&CONDA_PREFIX.as_bytes()[1..]).unwrap_or(path);
                    let is_listed = |line: &[u8]| line.strip_prefix(b"/") == Some(path);
                    matching(&|script| script.text.contains_str(in_prefix))
                        .or_else(|| matching(&|script| script.listed.lines().any(is_listed)))
                })
            })
            .unwrap_or_default()
    }
}

fn debian_scripts(files: &Files) -> Vec<InstallScript> {
    let read = |stem: &[u8], ending: &str| {
        files.read_or_empty(join(DPKG_INFO, &[stem, ending.as_bytes()].concat()))
    };
    let stems = files.names_in(DPKG_INFO).filter_map(|name| name.strip_suffix(b".list"));
    let script = |stem: &[u8]| InstallScript {
        package: format!(
            "Debian package `{}`",
            stem.split_str(":").next().unwrap_or(stem).as_bstr()
        ),
        text: [read(stem, ".preinst"), read(stem, ".postinst")].concat().into(),
        listed: read(stem, ".list").into(),
    };
    stems.map(script).filter(|script| !script.text.is_empty()).collect()
}

fn conda_scripts(packages: &[Package], files: &Files) -> Vec<InstallScript> {
    let script = |Package { name, .. }: &Package| InstallScript {
        package: format!("conda package `{name}`"),
        text: files.read_or_empty(format!("{CONDA_PREFIX}/bin/.{name}-post-link.sh")).into(),
        listed: BString::default(),
    };
    packages.iter().map(script).filter(|script| !script.text.is_empty()).collect()
}
