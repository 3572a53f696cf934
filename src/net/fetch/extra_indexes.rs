//! Finds the indexes that this machine's pip and uv ask beside PyPI.

use anyhow::Result;
use url::Url;

use super::system_mirrors::{parse_index, pip_conf_paths, read_settings};
use crate::system::host;

const VARIABLES: [&str; 3] = ["UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"];

/// Returns each index with the variable or the file that names it.
pub fn extra_pypi_indexes() -> Result<Vec<(String, Url)>> {
    let mut settings = Vec::new();
    for variable in VARIABLES {
        settings.extend(host::text_variable(variable).map(|value| (variable.to_owned(), value)));
    }
    for path in pip_conf_paths() {
        settings.push((path.display().to_string(), in_pip_conf(&read_settings(&path)?)));
    }
    let indexes = settings.iter().flat_map(|(setting, value)| {
        value.split_whitespace().filter_map(|index| Some((setting.clone(), with_login(index)?)))
    });
    Ok(indexes.collect())
}

/// uv takes the login for `NAME=URL` from variables.
fn with_login(index: &str) -> Option<Url> {
    let mut url = parse_index(index)?;
    let name = index.split('=').next()?.to_uppercase().replace(['-', '.'], "_");
    let variable = |part| host::text_variable(&format!("UV_INDEX_{name}_{part}"));
    if let Some(password) = variable("PASSWORD") {
        url.set_username(&variable("USERNAME").unwrap_or_default()).ok();
        url.set_password(Some(&password)).ok();
    }
    Some(url)
}

/// A value goes on over the lines that are indented further than its key.
fn in_pip_conf(text: &str) -> String {
    let mut values = Vec::new();
    let mut key_indent = None;
    for line in text.lines() {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        if content.is_empty() || content.starts_with(['#', ';']) {
            continue;
        }
        if key_indent.is_some_and(|key_indent| indent > key_indent) {
            values.push(content);
            continue;
        }
        let (key, value) = content.split_once(['=', ':']).unwrap_or_default();
        let is_extra = key.trim().to_lowercase().replace('_', "-") == "extra-index-url";
        key_indent = is_extra.then_some(indent);
        values.extend(is_extra.then_some(value));
    }
    values.join(" ")
}
