//! How one lock or image differs from another, in the terms that a reviewer cares about.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Lock;
use crate::recipe::spec::Ecosystem;

#[derive(Serialize)]
pub struct Change {
    /// An ecosystem, `source` or `base`; of an image also `env`, `label` or `start`.
    pub kind: &'static str,
    pub name: String,
    /// Versions, commits or digests. Empty for what is new.
    pub from: Vec<String>,
    /// Empty for what is gone.
    pub to: Vec<String>,
}

/// For each kind and name, every version and the file that it is.
#[derive(Default)]
pub struct Versions(BTreeMap<(&'static str, String), BTreeSet<(String, String)>>);

impl Versions {
    pub fn add(&mut self, kind: &'static str, name: &str, version: String, file: String) {
        self.0.entry((kind, name.into())).or_default().insert((version, file));
    }

    pub fn changes_since(&self, old: &Self) -> Vec<Change> {
        let before = &old.0;
        let after = &self.0;
        let none = BTreeSet::new();
        let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let change = |key: &(&'static str, String)| {
            let from = before.get(key).unwrap_or(&none);
            let to = after.get(key).unwrap_or(&none);
            // Another build of one version is told by its file.
            let is_rebuild = from.iter().map(|it| &it.0).eq(to.iter().map(|it| &it.0));
            let shown =
                |it: &(String, String)| if is_rebuild { it.1.clone() } else { it.0.clone() };
            (from != to).then(|| Change {
                kind: key.0,
                name: key.1.clone(),
                from: from.difference(to).map(shown).collect(),
                to: to.difference(from).map(shown).collect(),
            })
        };
        names.into_iter().filter_map(change).collect()
    }
}

impl Lock {
    pub fn changes_since(&self, old: &Self) -> Vec<Change> {
        self.versions().changes_since(&old.versions())
    }

    fn versions(&self) -> Versions {
        let mut versions = Versions::default();
        for ecosystem in Ecosystem::ALL {
            for package in self.packages(ecosystem) {
                versions.add(
                    ecosystem.name(),
                    &package.name,
                    package.version.clone(),
                    package.file_name().into(),
                );
            }
        }
        for source in &self.sources {
            let commit = source.origin.commit.as_ref().map(|it| it.chars().take(12).collect());
            let file =
                source.origin.file.as_ref().and_then(|it| Some(it.rsplit('/').next()?.into()));
            versions.add(
                "source",
                &source.name,
                commit.or(file).unwrap_or(source.digest.short()),
                source.digest.short(),
            );
        }
        for image in &self.images {
            versions.add("base", &image.reference, image.digest.short(), String::new());
        }
        versions
    }
}
