//! How one lock or image differs from another, in the terms that a reviewer cares about.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Lock;
use crate::recipe::spec::Ecosystem;

#[derive(Serialize)]
pub struct Change {
    /// The kind is an ecosystem, `source` or `base`. An image also has `env`, `label` and `start`.
    pub kind: &'static str,
    pub name: String,
    /// The old versions, commits or digests. The list is empty for an addition.
    pub from: Vec<String>,
    /// The new ones. The list is empty for a removal.
    pub to: Vec<String>,
}

/// The versions of everything in a lock or an image, by kind and name.
#[derive(Default)]
pub struct Versions(BTreeMap<(&'static str, String), BTreeSet<VersionedFile>>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct VersionedFile {
    version: String,
    file: String,
}

impl Versions {
    pub fn add(&mut self, kind: &'static str, name: &str, version: String, file: String) {
        self.0.entry((kind, name.into())).or_default().insert(VersionedFile { version, file });
    }

    pub fn changes_since(&self, old: &Self) -> Vec<Change> {
        let Self(before) = old;
        let Self(after) = self;
        let none = BTreeSet::new();
        let keys: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let mut changes = Vec::new();
        for key @ (kind, name) in keys {
            let from = before.get(key).unwrap_or(&none);
            let to = after.get(key).unwrap_or(&none);
            if from == to {
                continue;
            }
            // Two builds of one version differ only in their files, so those are shown.
            let is_rebuild =
                from.iter().map(|old| &old.version).eq(to.iter().map(|new| &new.version));
            let label = |VersionedFile { version, file }: &VersionedFile| {
                if is_rebuild { file.clone() } else { version.clone() }
            };
            changes.push(Change {
                kind,
                name: name.clone(),
                from: from.difference(to).map(label).collect(),
                to: to.difference(from).map(label).collect(),
            });
        }
        changes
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
            let commit =
                source.origin.commit.as_ref().map(|commit| commit.chars().take(12).collect());
            let file =
                source.origin.file.as_ref().and_then(|path| Some(path.rsplit('/').next()?.into()));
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
