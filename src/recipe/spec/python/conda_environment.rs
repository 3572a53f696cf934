//! Reads conda's `environment.yml` files.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, UserMessageFormatter};

use super::Importer;
use super::requirements_file::Inclusion;
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::is_identifier;
use crate::recipe::spec::keys::EnvValue;
use crate::recipe::spec::spanned::{File, Text};

/// The selectors that match x86-64 Linux.
const OUR_PLATFORM: [&str; 5] = ["linux", "linux64", "unix", "x86", "x86_64"];
/// The selectors that match only other platforms.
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

impl Environment {
    fn parse(file: &File) -> Result<Self, Diagnostic> {
        let yaml = selected_lines(file)?;
        let options = serde_saphyr::options! {
            // `yes`, `007` and `1_0` are names, and not booleans or numbers.
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
            allow_numeric_underscores: false,
            lowercase_radix_prefixes_only: true,
            null_as_string: true,
            // Each of these would otherwise drop a package or a variable in silence.
            duplicate_keys: DuplicateKeyPolicy::Error,
            merge_keys: MergeKeyPolicy::Error,
            reject_unsupported_tags: true,
            bom_inside_document_as_content: true,
            // The diagnostic shows its own excerpt.
            with_snippet: false,
        };
        // An empty file is a null document.
        match serde_saphyr::from_str_with_options::<Option<Self>>(&yaml, options) {
            Ok(environment) => Ok(environment.unwrap_or_default()),
            Err(error) => {
                let at = error.location().map_or(0, |location| byte_offset(&yaml, location));
                let reason = error.render_with_formatter(&UserMessageFormatter);
                Err(file
                    .text_at(at..at, String::new())
                    .error(format!("it is not a conda environment: {reason}")))
            }
        }
    }
}

/// The parser counts characters, and gives no byte offset for a syntax error.
fn byte_offset(yaml: &str, location: serde_saphyr::Location) -> usize {
    let characters = usize::try_from(location.span().offset()).unwrap_or(usize::MAX);
    yaml.chars().take(characters).map(char::len_utf8).sum()
}

impl Importer<'_> {
    pub(super) fn environment(&mut self, path: &Text) -> Result<()> {
        let file = self.read(path)?;
        let Environment { channels, dependencies, variables, .. } = Environment::parse(&file)?;
        let Some(dependencies) = dependencies else {
            bail!(
                path.error(format!("`{path}` has no `dependencies`"))
                    .hint("write it again with `conda env export`, or list its packages there")
            );
        };
        for channel in channels.unwrap_or_default() {
            if channel != "nodefaults" {
                self.layer.channels.push(file.find(&channel));
            }
        }
        for dependency in &dependencies {
            self.dependency(&file, dependency)?;
        }
        for (name, value) in variables.unwrap_or_default() {
            if !is_identifier(&name) {
                bail!(file.find(&name).error(format!("`{name}` cannot name a variable")));
            }
            let value = file.find(&name).with(EnvValue::Replace(value.unwrap_or_default()));
            self.layer.settings.env.entry(name).or_insert(value);
        }
        Ok(())
    }

    fn dependency(&mut self, file: &File, dependency: &Value) -> Result<()> {
        let Value::Object(table) = dependency else {
            self.layer.conda.image.extend(scalar(file, dependency)?);
            return Ok(());
        };
        for (key, value) in table {
            let key = file.find(key.trim());
            if let Some(selector) = key.strip_prefix("sel(").and_then(|rest| rest.strip_suffix(')'))
            {
                if selector_matches(&key.with(selector.into()))? {
                    self.dependency(file, value)?;
                }
            } else if key.value == "pip" && (value.is_array() || value.is_null()) {
                self.layer.conda.image.push(key);
                for line in value.as_array().into_iter().flatten() {
                    if let Some(line) = scalar(file, line)? {
                        self.line(&line, Inclusion::default())?;
                    }
                }
            } else {
                bail!(key.error(format!("conda knows no `{key}:` among the dependencies")).hint(
                    if value.is_array() {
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

/// Reads an entry that must be a string. Returns `None` for an empty entry.
fn scalar(file: &File, value: &Value) -> Result<Option<Text>, Diagnostic> {
    let first_key = || value.as_object()?.keys().next().map(String::as_str);
    match value {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(file.find(text.trim()))),
        _ => Err(file
            .find(first_key().unwrap_or("dependencies"))
            .error("expected a package here")
            .hint("write each on a line of its own, as `- NAME=VERSION`, or `- NAME==VERSION` for pip")),
    }
}

/// Blanks out each line whose `# [SELECTOR]` is for another platform. It is replaced by spaces, so
/// that byte offsets stay valid.
fn selected_lines(file: &File) -> Result<String, Diagnostic> {
    let mut text = String::new();
    for line in file.text().split_inclusive('\n') {
        let selector = line.split_once(" #").filter(|(entry, _)| entry.trim().starts_with('-'));
        let selector =
            selector.and_then(|(_, rest)| rest.trim().strip_prefix('[')?.strip_suffix(']'));
        let span = text.len()..text.len() + line.trim_end().len();
        match selector {
            Some(selector) if !selector_matches(&file.text_at(span, selector.into()))? => {
                text.extend(line.bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }));
            }
            _ => text.push_str(line),
        }
    }
    Ok(text)
}

fn selector_matches(selector: &Text) -> Result<bool, Diagnostic> {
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
