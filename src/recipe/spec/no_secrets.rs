//! Refuses credentials in all that an image carries: its recipes, its variables and its addresses.
//!
//! These errors have no location, since an excerpt would print the secret.

use std::fmt::Display;

use toml::Value;

use super::spanned::{File, Location, Text};
use crate::base::credentials;
use crate::base::diagnostic::Diagnostic;

type Result = std::result::Result<(), Diagnostic>;

const FOR_DOWNLOADS: &str =
    "put a download's credentials in `~/.netrc`, or in a `[mirrors]` entry of config.toml";
const REPOSITORY_KEYS: [&str; 3] = ["channels", "deb", "pypi"];

pub fn check_file(file: &File) -> Result {
    let Some(index) = file.text().lines().position(credentials::are_in) else { return Ok(()) };
    let place = format!("line {} of `{}`", index + 1, file.location());
    Err(Diagnostic::bad_input(format!("{place} holds a password or a token"))
        .hint("the file travels in the image, comments too")
        .hint(FOR_DOWNLOADS))
}

/// Checks a spec, a layer or a site. The image of each target carries the whole file, so every key
/// counts, whether or not it applies.
pub fn check_recipe(file: &File) -> Result {
    check_file(file)?;
    let table: toml::Table = file.parse()?;
    table.iter().try_for_each(|(key, value)| check_value(file, key, value))
}

fn check_value(file: &File, key: &str, value: &Value) -> Result {
    match value {
        Value::Table(table) => {
            table.iter().try_for_each(|(key, value)| check_value(file, key, value))
        }
        Value::Array(items) => items.iter().try_for_each(|item| {
            // The other lists hold packages or folders, and their names say nothing of secrets.
            check_value(file, if key == "channels" { key } else { "" }, item)
        }),
        Value::String(text)
            if REPOSITORY_KEYS.contains(&key) && credentials::are_in_repository(text) =>
        {
            Err(address_error(file.location()))
        }
        Value::String(text) => check_variable(key, text, format_args!("`{}`", file.location())),
        _ => Ok(()),
    }
}

pub fn check_key(name: &Text, value: &str) -> Result {
    check_variable(name, value, format_args!("`{}`", name.file()))
}

/// `origin` says where the variable was set.
pub fn check_variable(name: &str, value: &str, origin: impl Display) -> Result {
    if !credentials::are_in_variable(name, value) {
        return Ok(());
    }
    Err(Diagnostic::bad_input(format!(
        "`{name}` in {origin} holds a credential, which everyone who has the image could read"
    ))
    .hint(FOR_DOWNLOADS)
    .hint("give a program its token when the image runs, in the environment")
    .hint("if the value is no secret, choose a name that does not say so"))
}

pub fn address_error(file: &Location) -> Diagnostic {
    Diagnostic::bad_input(format!("an address in `{file}` holds credentials"))
        .hint("they would reach the lock and the image, so write the address without them")
        .hint(FOR_DOWNLOADS)
}
