//! conda's environment files.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_yaml::Value;

use super::Importer;
use super::requirements_file::Inclusion;
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::is_identifier;
use crate::recipe::spec::keys::EnvValue;
use crate::recipe::spec::spanned::{File, Text};

/// The selectors that hold on x86-64 Linux, and those that do not.
const OUR_PLATFORM: [&str; 5] = ["linux", "linux64", "unix", "x86", "x86_64"];
const OTHER_PLATFORMS: [&str; 10] =
    ["aarch64", "arm64", "linux32", "macos", "osx", "osx64", "ppc64le", "s390x", "win", "win64"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Environment {
    channels: Option<Vec<String>>,
    dependencies: Option<Vec<Value>>,
    variables: Option<BTreeMap<String, Option<String>>>,
    #[serde(rename = "name")]
    _name: IgnoredAny,
    #[serde(rename = "prefix")]
    _prefix: IgnoredAny,
    #[serde(rename = "platforms")]
    _platforms: IgnoredAny,
}

impl Importer<'_> {
    pub(super) fn environment(&mut self, path: &Text) -> Result<()> {
        let file = self.read(path)?;
        let Environment { channels, dependencies, variables, .. } =
            serde_yaml::from_str(&selected_lines(&file)?).map_err(|error| {
                let at = error.location().map_or(0, |location| location.index());
                file.text_at(at..at, String::new())
                    .error(format!("it is not a conda environment: {error}"))
            })?;
        if dependencies.is_none() {
            bail!(
                path.error(format!("`{path}` has no `dependencies`"))
                    .hint("write it again with `conda env export`, or list its packages there")
            );
        }
        let channels = channels.into_iter().flatten().filter(|channel| channel != "nodefaults");
        self.layer.channels.extend(channels.map(|channel| file.find(&channel)));
        for dependency in dependencies.iter().flatten() {
            self.dependency(&file, dependency)?;
        }
        for (name, value) in variables.into_iter().flatten() {
            if !is_identifier(&name) {
                bail!(file.find(&name).error(format!("`{name}` cannot name a variable")));
            }
            let value = file.find(&name).with(EnvValue::Replace(value.unwrap_or_default()));
            self.layer.settings.env.entry(name).or_insert(value);
        }
        Ok(())
    }

    fn dependency(&mut self, file: &File, dependency: &Value) -> Result<()> {
        let Value::Mapping(table) = dependency else {
            self.layer.conda.image.extend(scalar(file, dependency)?);
            return Ok(());
        };
        for (key, value) in table {
            let Some(key) = scalar(file, key)? else { continue };
            if let Some(selector) = key.strip_prefix("sel(").and_then(|rest| rest.strip_suffix(')'))
            {
                if holds(&key.with(selector.into()))? {
                    self.dependency(file, value)?;
                }
            } else if key.value == "pip" && (value.is_sequence() || value.is_null()) {
                self.layer.conda.image.push(key);
                for line in value.as_sequence().into_iter().flatten() {
                    if let Some(line) = scalar(file, line)? {
                        self.line(&line, Inclusion::default())?;
                    }
                }
            } else {
                bail!(key.error(format!("conda knows no `{key}:` among the dependencies")).hint(
                    if value.is_sequence() {
                        "a list of pip's packages stands under `- pip:`".into()
                    } else {
                        format!("write a package and its version as `- {key}=VERSION`")
                    }
                ));
            }
        }
        Ok(())
    }
}

/// `None` for an entry that is empty.
fn scalar(file: &File, value: &Value) -> Result<Option<Text>, Diagnostic> {
    let first_key = || value.as_mapping()?.keys().next()?.as_str();
    match value {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(file.find(text.trim()))),
        _ => Err(file
            .find(first_key().unwrap_or("dependencies"))
            .error("expected a package here")
            .hint("write each on a line of its own, as `- NAME=VERSION`, or `- NAME==VERSION` for pip")),
    }
}

/// The file with spaces in place of each line whose `# [SELECTOR]` is for another platform.
fn selected_lines(file: &File) -> Result<String, Diagnostic> {
    let mut text = String::new();
    for line in file.text().split_inclusive('\n') {
        let selector = line.split_once(" #").filter(|(entry, _)| entry.trim().starts_with('-'));
        let selector =
            selector.and_then(|(_, rest)| rest.trim().strip_prefix('[')?.strip_suffix(']'));
        let span = text.len()..text.len() + line.trim_end().len();
        match selector {
            Some(selector) if !holds(&file.text_at(span, selector.into()))? => {
                text.extend(line.bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }));
            }
            _ => text.push_str(line),
        }
    }
    Ok(text)
}

fn holds(selector: &Text) -> Result<bool, Diagnostic> {
    let term = |term: &str| {
        let term = term.trim();
        let name = term.strip_prefix("not ").unwrap_or(term).trim();
        if !OUR_PLATFORM.contains(&name) && !OTHER_PLATFORMS.contains(&name) {
            return Err(selector
                .error(format!("imgbuild does not know the selector `{name}`"))
                .hint(
                    "name a platform, such as `linux`, `osx` or `not win`, or remove the brackets",
                ));
        }
        Ok(OUR_PLATFORM.contains(&name) == (name == term))
    };
    let mut any = false;
    for alternative in selector.split(" or ") {
        let terms: Vec<_> = alternative.split(" and ").map(term).collect::<Result<_, _>>()?;
        any |= !terms.contains(&false);
    }
    Ok(any)
}
