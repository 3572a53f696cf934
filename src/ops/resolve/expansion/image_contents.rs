//! Tracks what an image contains, under the keys that a layer's `[automatic]` table uses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use pep440_rs::Version;

use super::Expander;
use crate::ops::resolve::python;
use crate::recipe::lock::{Lock, PYPI};
use crate::recipe::spec::{DEFAULT_PATH, Ecosystem, Python, Spanned, Variant};

#[derive(Default)]
pub struct ImageContents {
    pub python: Option<Python>,
    /// The version of each package, by `ECOSYSTEM:NAME`. A Python package is under `pypi` even if
    /// conda or the base image provides it.
    pub versions: BTreeMap<String, String>,
    /// For each package that the lock installs, the layers that do.
    pub installers: BTreeMap<String, BTreeSet<String>>,
    /// The wheels that come from an index or an address of the user's own.
    pub from_custom_index: BTreeSet<String>,
}

impl Expander<'_, '_> {
    /// Returns the version of the image's Python. If there is none, the error points at
    /// `needed_by`.
    pub(super) fn python_version<T>(&mut self, needed_by: &Spanned<T>) -> Result<Version> {
        if self.contents.python.is_none() {
            let lock = self.locker.lock_system(self.written, self.base)?;
            self.update_installed(self.written, &lock, &needed_by.with(()))?;
            self.locker.previous = lock;
        }
        Ok(self.contents.python.as_ref().expect("it was just set").version.parse()?)
    }

    /// Finds the image's Python if that is not known yet.
    pub(super) fn ensure_python(&mut self, variant: &Variant) -> Result<()> {
        let start = self.locker.found.spec.start();
        let has_solution = !self.contents.installers.is_empty();
        if self.contents.python.is_none() && has_solution {
            self.update_installed(variant, &self.locker.previous.clone(), &start)
        } else {
            self.python_version(&start).map(drop)
        }
    }

    /// Records the packages of `lock`. conda's packages and the base image are opened only if some
    /// layer may be added.
    pub(super) fn update_contents(&mut self, variant: &Variant, lock: &Lock) -> Result<()> {
        self.contents.versions.retain(|key, _| !key.starts_with("pypi:"));
        self.contents.installers.clear();
        self.contents.from_custom_index.clear();
        for ecosystem in Ecosystem::ALL {
            for (layer, packages) in
                lock.resolutions(ecosystem).iter().flat_map(|resolution| &resolution.installs)
            {
                for package in packages {
                    let key = format!("{}:{}", ecosystem.name(), package.name);
                    self.contents.versions.insert(key.clone(), package.version.clone());
                    self.contents.installers.entry(key.clone()).or_default().insert(layer.clone());
                    if ecosystem == Ecosystem::Pypi && package.repo != PYPI {
                        self.contents.from_custom_index.insert(key);
                    }
                }
            }
        }
        if self.triggered_layers().next().is_some() || self.contents.python.is_some() {
            self.update_installed(variant, lock, &self.locker.found.spec.start())?;
        }
        Ok(())
    }

    /// Records the image's Python, and all that the image has before any wheel is installed.
    pub(super) fn update_installed(
        &mut self,
        variant: &Variant,
        lock: &Lock,
        needed_by: &Spanned<()>,
    ) -> Result<()> {
        let files = self.locker.base_files(self.base)?;
        let base = python::find_in_base(self.base, files.as_ref())?;
        let versions = &mut self.contents.versions;
        if let Some(base) = &base {
            for (name, distribution) in &base.distributions {
                versions.insert(format!("base:{name}"), distribution.version.clone());
            }
        }
        if let Some((image, files)) = self.base.zip(files.as_ref()) {
            let env = image.image.config.runtime.variables();
            let folders = env.get("PATH").map_or(DEFAULT_PATH, String::as_str).split(':');
            let commands = folders
                .filter_map(|folder| files.tree.follow(folder))
                .flat_map(|folder| folder.children.keys());
            versions.extend(commands.map(|name| (format!("command:{name}"), String::new())));
        }
        for ecosystem in [Ecosystem::Deb, Ecosystem::Conda] {
            for resolution in lock.resolutions(ecosystem) {
                for package in resolution.installs.values().flatten() {
                    let key = format!("{}:{}", ecosystem.name(), package.name);
                    versions.insert(key, package.version.clone());
                }
            }
        }
        let installed = self.locker.installed_python(variant, lock, base, needed_by)?;
        for (name, package) in installed.present {
            self.contents.versions.entry(format!("pypi:{name}")).or_insert(package.version);
        }
        self.contents.python = Some(installed.python);
        Ok(())
    }
}
