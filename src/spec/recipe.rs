//! A spec or a layer exactly as written, and how one set of keys is laid over another.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::text::{File, Text, Written};
use super::waiver::Check;
use crate::diagnostic::Diagnostic;
use crate::target::{Target, Vendor};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Recipe {
    pub description: Option<Text>,
    pub base: Option<Text>,
    pub layers: Vec<Text>,
    pub gpus: Vec<Text>,
    pub needs: Vec<Text>,
    pub build_needs: Vec<Text>,
    pub deb: Vec<Text>,
    pub conda: Vec<Text>,
    pub supplies: Vec<Text>,
    pub vars: BTreeMap<Text, Text>,
    pub env: BTreeMap<Text, Written<EnvValue>>,
    pub repos: BTreeMap<Text, Repo>,
    pub sources: BTreeMap<Text, Source>,
    pub build: Build,
    pub test: Vec<Test>,
    pub kernel_files: Vec<Text>,
    pub waive: Vec<Waive>,
    pub entrypoint: Option<Written<Vec<Text>>>,
    pub cmd: Option<Written<Vec<Text>>>,
    pub labels: BTreeMap<Text, Text>,
    pub workdir: Option<Text>,
    pub when: BTreeMap<Text, Recipe>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "expected a string in quotes, or a list of folders")]
pub enum EnvValue {
    Replace(String),
    /// Folders to put in front of a search path.
    Prepend(Vec<String>),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Repo {
    pub deb: Option<Text>,
    pub suites: Vec<Text>,
    pub components: Vec<Text>,
    pub key: Option<Text>,
    pub accept_expired: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with `path` or `url`")]
pub struct Source {
    pub path: Option<Text>,
    pub exclude: Vec<Text>,
    pub url: Option<Text>,
    pub sha256: Option<Text>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Build {
    pub per_gpu: Option<Written<bool>>,
    pub deb: Vec<Text>,
    pub conda: Vec<Text>,
    pub env: BTreeMap<Text, Written<EnvValue>>,
    pub run: Option<Text>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `run`")]
pub struct Test {
    pub run: Text,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `check`, `path` and `reason`")]
pub struct Waive {
    pub check: Check,
    pub path: Text,
    pub reason: Text,
}

impl Recipe {
    pub fn parse_spec(file: &File) -> Result<Self, Diagnostic> {
        let recipe: Self = file.parse()?;
        for (condition, keys) in &recipe.when {
            Condition::parse(condition)?;
            if let Some(misplaced) = keys.gpus.first().or(keys.when.keys().next()) {
                return Err(misplaced.error("`gpus` and `when` cannot stand under `when`"));
            }
        }
        Ok(recipe)
    }

    pub fn parse_layer(file: &File) -> Result<Self, Diagnostic> {
        let recipe = Self::parse_spec(file)?;
        for keys in recipe.and_conditional() {
            if let Some(misplaced) = keys.base.iter().chain(&keys.layers).chain(&keys.gpus).next() {
                return Err(misplaced
                    .error("`base`, `layers` and `gpus` belong in a spec, and this is a layer")
                    .hint("a layer lists the layers beneath it in `needs`"));
            }
        }
        Ok(recipe)
    }

    /// These keys, and those under each `when`.
    pub fn and_conditional(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.when.values())
    }

    /// The keys that hold for `target`: the vendor's, then the processor's, then its features'.
    pub fn for_target(&self, target: Option<&Target>) -> Result<Self, Diagnostic> {
        let mut matching = Vec::new();
        for (condition, keys) in &self.when {
            match (Condition::parse(condition)?, target) {
                (Condition::Vendor(vendor), Some(target)) if vendor == target.vendor() => {
                    matching.push((None, keys));
                }
                (Condition::Target(wanted), Some(target)) if wanted.covers(target) => {
                    matching.push((Some(wanted), keys));
                }
                _ => {}
            }
        }
        matching.sort_by(|a, b| a.0.cmp(&b.0));
        let mut recipe = Self { when: BTreeMap::new(), ..self.clone() };
        for (_, keys) in matching {
            recipe.overlay(keys.clone());
        }
        Ok(recipe)
    }
}

enum Condition {
    Vendor(Vendor),
    Target(Target),
}

impl Condition {
    fn parse(text: &Text) -> Result<Self, Diagnostic> {
        if let Some(vendor) =
            Vendor::ALL.into_iter().find(|it| text.eq_ignore_ascii_case(it.name()))
        {
            return Ok(Self::Vendor(vendor));
        }
        text.parse().map(Self::Target).map_err(|_| {
            let known = Vendor::ALL.map(Vendor::name).into_iter().chain(Target::processors());
            Diagnostic::unknown("vendor or target", text, known).at(&text.place())
        })
    }
}

/// Lists append, tables merge key by key, and other values replace.
trait Overlay {
    fn overlay(&mut self, top: Self);
}

impl<T> Overlay for Vec<T> {
    fn overlay(&mut self, top: Self) {
        self.extend(top);
    }
}

impl<T> Overlay for Option<T> {
    fn overlay(&mut self, top: Self) {
        *self = top.or(self.take());
    }
}

impl Overlay for Text {
    fn overlay(&mut self, top: Self) {
        *self = top;
    }
}

impl Overlay for Written<EnvValue> {
    fn overlay(&mut self, top: Self) {
        match (&mut self.value, &top.value) {
            (EnvValue::Prepend(folders), EnvValue::Prepend(more)) => {
                folders.extend_from_slice(more);
            }
            _ => *self = top,
        }
    }
}

impl<T: Overlay> Overlay for BTreeMap<Text, T> {
    fn overlay(&mut self, top: Self) {
        for (key, value) in top {
            match self.get_mut(&key) {
                Some(below) => below.overlay(value),
                None => drop(self.insert(key, value)),
            }
        }
    }
}

/// Overlays a table field by field. The pattern makes the compiler insist on every field.
macro_rules! overlay_fields {
    ($($table:ident { $($field:ident),* })*) => {$(
        impl Overlay for $table {
            fn overlay(&mut self, $table { $($field),* }: Self) {
                $(self.$field.overlay($field);)*
            }
        }
    )*};
}

overlay_fields! {
    Repo { deb, suites, components, key, accept_expired }
    Source { path, exclude, url, sha256 }
    Build { per_gpu, deb, conda, env, run }
    Recipe {
        description, base, layers, gpus, needs, build_needs, deb, conda, supplies, vars, env, repos,
        sources, build, test, kernel_files, waive, entrypoint, cmd, labels, workdir, when
    }
}
