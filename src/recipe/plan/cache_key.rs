//! A step's key: exactly what decides its output.
//!
//! It holds the content of what the step sees, not how that was made, so a rebuilt step with the same
//! output stops a rebuild there. Names, jobs, mirrors and proxies are not in it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::step::{Action, Step};
use crate::base::diagnostic::quoted_list;
use crate::base::digest::Digest;

/// Raise it when a step would give other bytes for the same definition.
const KEY_VERSION: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Key(pub Digest);

impl Key {
    /// Where a result is kept that owes something to an earlier build's folder.
    pub fn resumed(self) -> Self {
        Self(Digest::of_value(&("resumed", self)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    version: u32,
    imgbuild: String,
    kind: String,
    /// The script, the record or the base image.
    body: Option<Digest>,
    /// By file name.
    packages: BTreeMap<String, Digest>,
    sources: BTreeMap<String, (Option<String>, Digest)>,
    env: BTreeMap<String, String>,
    kernel_files: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    listed_as: Option<String>,
}

impl Definition {
    pub fn of(step: &Step) -> Self {
        let mut definition = Self {
            version: KEY_VERSION,
            imgbuild: env!("CARGO_PKG_VERSION").into(),
            kind: step.action.kind().into(),
            env: step.env.clone(),
            kernel_files: step.kernel_files.clone(),
            ..Self::default()
        };
        match &step.action {
            Action::Image(digest) | Action::Finish { record: digest, .. } => {
                definition.body = Some(*digest)
            }
            Action::Deb(packages) | Action::Conda(packages) | Action::Pypi(packages) => {
                let files = packages.iter().map(|it| (it.file_name().to_owned(), it.digest));
                definition.packages = files.collect();
            }
            Action::Script { run, sources, listed_as, .. } => {
                definition.listed_as.clone_from(listed_as);
                definition.body = Some(Digest::of(run));
                let sources = sources
                    .iter()
                    .map(|(name, it)| (name.clone(), (it.file_name.clone(), it.digest)));
                definition.sources = sources.collect();
            }
            Action::Test { run } => definition.body = Some(Digest::of(run)),
        }
        definition
    }

    /// The key of this step on top of outputs with these contents, lowest first.
    pub fn key(&self, sees: &[Digest]) -> Key {
        Key(Digest::of_value(&(self, sees)))
    }

    /// How it differs from an earlier definition, in words.
    pub fn changes_since(&self, old: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        if (self.version, &self.imgbuild) != (old.version, &old.imgbuild) {
            changes.push(format!("it was built by imgbuild {}", old.imgbuild));
        }
        if self.body != old.body {
            changes.push(match self.kind.as_str() {
                "finish" => "a recipe or the lock changed".into(),
                "image" => "the base image changed".into(),
                _ => "its script changed".into(),
            });
        }
        if self.listed_as != old.listed_as {
            changes.push("it lists its sources in another way".into());
        }
        if self.kernel_files != old.kernel_files {
            changes.push("its `kernel_files` changed".into());
        }
        for (what, names) in [
            ("packages", differing(&self.packages, &old.packages)),
            ("sources", differing(&self.sources, &old.sources)),
            ("environment", differing(&self.env, &old.env)),
        ] {
            const SHOWN: usize = 4;
            let shown = quoted_list(names.iter().take(SHOWN));
            match names.len() {
                0 => {}
                1..=SHOWN => changes.push(format!("its {what} changed: {shown}")),
                count => {
                    changes.push(format!("its {what} changed: {shown} and {} more", count - SHOWN));
                }
            }
        }
        changes
    }
}

fn differing<'a, T: PartialEq>(
    new: &'a BTreeMap<String, T>,
    old: &'a BTreeMap<String, T>,
) -> BTreeSet<&'a String> {
    new.keys().chain(old.keys()).filter(|name| new.get(*name) != old.get(*name)).collect()
}
