//! Combines the layers' `env`, `labels`, `entrypoint`, `cmd` and `workdir`.
//!
//! A layer overrides the layers that it sees. Two that do not see each other must agree.

use std::collections::{BTreeMap, BTreeSet};

use super::keys::EnvValue;
use super::layer::{Layer, Settings};
use super::spanned::Spanned;
use super::variant::Variant;
use crate::base::diagnostic::Diagnostic;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where conda's packages are installed.
pub const CONDA_PREFIX: &str = "/opt/env";

/// The combined settings of a variant's layers. `None` keeps a base image's value.
pub struct Startup {
    pub labels: BTreeMap<String, String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub workdir: Option<String>,
}

/// Returns the value that the highest of `layers` gives to `key`, with that layer's index. It is an
/// error if a layer that it does not see gives another value.
fn winning_value<'a, T: PartialEq>(
    key: &str,
    layers: &[&'a Layer],
    get: impl Fn(&'a Settings) -> Option<&'a Spanned<T>>,
) -> Result<Option<(usize, &'a T)>, Diagnostic> {
    let mut setters = layers
        .iter()
        .enumerate()
        .rev()
        .filter_map(|(height, layer)| Some((height, layer, get(&layer.settings)?)));
    let Some((height, top, value)) = setters.next() else { return Ok(None) };
    match setters
        .find(|(_, lower, other)| *other != value && !top.visible_layers.contains(&lower.name))
    {
        Some((_, lower, _)) => Err(value
            .error(format!("`{}` and `{}` give `{key}` different values", lower.name, top.name))
            .hint("set it in the spec, or make the layer that should win need the other")),
        None => Ok(Some((height, &value.value))),
    }
}

/// Applies `layers`, lowest first, to the environment of a base image.
pub fn environment(
    base: &BTreeMap<String, String>,
    layers: &[&Layer],
) -> Result<BTreeMap<String, String>, Diagnostic> {
    let mut env = base.clone();
    let path = env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    if layers.iter().any(|layer| !layer.conda.image.is_empty()) {
        add_conda(path);
    }
    let names: BTreeSet<_> = layers.iter().flat_map(|layer| layer.settings.env.keys()).collect();
    for name in names {
        let replaces = |value: &&Spanned<EnvValue>| matches!(value.value, EnvValue::Replace(_));
        let replaced =
            winning_value(name, layers, |settings| settings.env.get(name).filter(replaces))?;
        let mut value = match replaced {
            Some((_, EnvValue::Replace(value))) => value.clone(),
            _ => env.remove(name).unwrap_or_default(),
        };
        let was_replaced = |layer: &Layer| {
            replaced.is_some_and(|(top, _)| layers[top].visible_layers.contains(&layer.name))
        };
        for layer in layers.iter().filter(|layer| !was_replaced(layer)) {
            if let Some(EnvValue::Prepend(folders)) =
                layer.settings.env.get(name).map(|written| &written.value)
            {
                value = prepend(folders, &value);
            }
        }
        env.insert(name.clone(), value);
    }
    Ok(env)
}

/// The environment of the script of the last of `layers`.
pub fn script_environment(
    base: &BTreeMap<String, String>,
    layers: &[&Layer],
) -> Result<BTreeMap<String, String>, Diagnostic> {
    let mut env = environment(base, layers)?;
    let Some((layer, script)) =
        layers.last().and_then(|layer| Some((layer, layer.script.as_ref()?)))
    else {
        return Ok(env);
    };
    if !layer.conda.build.is_empty() {
        add_conda(env.entry("PATH".into()).or_default());
    }
    // The image's home is not the build's: what tools leave there must not reach a layer.
    env.remove("HOME");
    env.extend(script.variables.clone());
    for (name, written) in &script.env {
        let value = env.entry(name.clone()).or_default();
        *value = match &written.value {
            EnvValue::Replace(new) => new.clone(),
            EnvValue::Prepend(folders) => prepend(folders, value),
        };
    }
    Ok(env)
}

fn add_conda(path: &mut String) {
    let bin = format!("{CONDA_PREFIX}/bin");
    if !path.split(':').any(|folder| folder == bin) {
        *path = prepend(&[bin], path);
    }
}

fn prepend(folders: &[String], path: &str) -> String {
    let old = path.split(':').filter(|old| !old.is_empty() && folders.iter().all(|new| new != old));
    folders.iter().map(String::as_str).chain(old).collect::<Vec<_>>().join(":")
}

impl Variant {
    /// Whether a shipped layer replaces the variable `name`, instead of only prepending to it.
    pub fn replaces_variable(&self, name: &str) -> bool {
        let mut values =
            self.shipped().into_iter().filter_map(|layer| layer.settings.env.get(name));
        values.any(|written| matches!(written.value, EnvValue::Replace(_)))
    }

    pub fn startup(&self) -> Result<Startup, Diagnostic> {
        let layers = self.shipped();
        let mut labels = BTreeMap::new();
        for name in layers.iter().flat_map(|layer| layer.settings.labels.keys()) {
            if let Some((_, value)) =
                winning_value(name, &layers, |settings| settings.labels.get(name))?
            {
                labels.insert(name.clone(), value.clone());
            }
        }
        let entrypoint =
            winning_value("entrypoint", &layers, |settings| settings.entrypoint.as_ref())?;
        let cmd = winning_value("cmd", &layers, |settings| settings.cmd.as_ref())?;
        let workdir = winning_value("workdir", &layers, |settings| settings.workdir.as_ref())?;
        // A `cmd` from beneath was meant for another entrypoint.
        let cmd = match (entrypoint, cmd) {
            (Some((height, _)), cmd) if cmd.is_none_or(|(lower, _)| lower < height) => Some(vec![]),
            (_, cmd) => cmd.map(|(_, words)| words.clone()),
        };
        let entrypoint = entrypoint.map(|(_, words)| words.clone());
        Ok(Startup { labels, entrypoint, cmd, workdir: workdir.map(|(_, path)| path.clone()) })
    }
}
