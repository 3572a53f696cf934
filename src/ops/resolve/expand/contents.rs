//! What an image holds, in the terms of a layer's `[automatic]`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use pep440_rs::Version;

use super::Expander;
use crate::ops::resolve::python;
use crate::recipe::lock::{Lock, PYPI};
use crate::recipe::spec::{DEFAULT_PATH, Ecosystem, Python, Variant, Written};

#[derive(Default)]
pub struct Contents {
    pub python: Option<Python>,
    /// By `ECOSYSTEM:NAME`. A Python package is under `pypi` whoever brought it.
    pub versions: BTreeMap<String, String>,
    /// For each package that the lock installs, the layers that do.
    pub installers: BTreeMap<String, BTreeSet<String>>,
    /// The wheels that come from an index or an address of the user's own.
    pub from_own_index: BTreeSet<String>,
}

impl Expander<'_, '_> {
    /// The version of the image's Python. `asker` needs one.
    pub(super) fn python<T>(&mut self, asker: &Written<T>) -> Result<Version> {
        if self.contents.python.is_none() {
            let lock = self.locker.lock_system(self.written, self.base)?;
            self.note_installed(self.written, &lock, &asker.with(()))?;
            self.locker.last = lock;
        }
        Ok(self.contents.python.as_ref().expect("it was just noted").version.parse()?)
    }

    /// Opens conda's packages and the base image only if some layer may be added.
    pub(super) fn note_contents(&mut self, variant: &Variant, lock: &Lock) -> Result<()> {
        self.contents.versions.retain(|key, _| !key.starts_with("pypi:"));
        self.contents.installers.clear();
        self.contents.from_own_index.clear();
        for ecosystem in Ecosystem::ALL {
            for (layer, packages) in
                lock.resolutions(ecosystem).iter().flat_map(|resolution| &resolution.installs)
            {
                for package in packages {
                    let key = format!("{}:{}", ecosystem.name(), package.name);
                    self.contents.versions.insert(key.clone(), package.version.clone());
                    self.contents.installers.entry(key.clone()).or_default().insert(layer.clone());
                    if ecosystem == Ecosystem::Pypi && package.repo != PYPI {
                        self.contents.from_own_index.insert(key);
                    }
                }
            }
        }
        if self.brought_layers().next().is_some() || self.contents.python.is_some() {
            self.note_installed(variant, lock, &self.locker.found.spec.start())?;
        }
        Ok(())
    }

    pub(super) fn note_installed(
        &mut self,
        variant: &Variant,
        lock: &Lock,
        asker: &Written<()>,
    ) -> Result<()> {
        let files = self.locker.files_of(self.base)?;
        let base = python::of_base(self.base.zip(files.as_ref()))?;
        let versions = &mut self.contents.versions;
        for (name, found) in base.iter().flat_map(|base| &base.distributions) {
            versions.insert(format!("base:{name}"), found.version.clone());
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
            for package in lock
                .resolutions(ecosystem)
                .iter()
                .flat_map(|resolution| resolution.installs.values().flatten())
            {
                versions.insert(
                    format!("{}:{}", ecosystem.name(), package.name),
                    package.version.clone(),
                );
            }
        }
        let installed = self.locker.installed_python(variant, lock, base, asker)?;
        for (name, package) in installed.present {
            self.contents.versions.entry(format!("pypi:{name}")).or_insert(package.version);
        }
        self.contents.python = Some(installed.python);
        Ok(())
    }
}
