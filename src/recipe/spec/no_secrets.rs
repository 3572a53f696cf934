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
    check_lines(file, |line| credentials::are_in(line) || credentials::are_assigned_in(line))
}

fn check_lines(file: &File, has_secret: impl Fn(&str) -> bool) -> Result {
    let text = file.text();
    let key = || credentials::private_key_start(text).map(|at| text[..at].matches('\n').count());
    let Some(index) = text.lines().position(has_secret).or_else(key) else { return Ok(()) };
    let place = format!("line {} of `{}`", index + 1, file.location());
    Err(Diagnostic::bad_input(format!("{place} holds a password or a token"))
        .hint("the file travels in the image, comments too")
        .hint(FOR_DOWNLOADS))
}

/// Checks a spec, a layer or a site. The image of each target carries the whole file, so every key
/// counts, whether or not it applies.
pub fn check_recipe(file: &File) -> Result {
    check_lines(file, credentials::are_in)?;
    let table: toml::Table = file.parse()?;
    table.iter().try_for_each(|(key, value)| check_value(file, key, value))?;
    // This comes last, since an error that names the key is clearer. Only comments are left.
    check_lines(file, credentials::are_assigned_in)
}

fn check_value(file: &File, key: &str, value: &Value) -> Result {
    match value {
        Value::Table(table) => {
            table.iter().try_for_each(|(key, value)| check_value(file, key, value))
        }
        Value::Array(items) if key == "channels" => {
            items.iter().try_for_each(|item| check_value(file, key, item))
        }
        Value::Array(items) => {
            let words: Vec<_> = items.iter().filter_map(Value::as_str).collect();
            check_command(key, &words.join(" "), file.location())?;
            // The name of a list says nothing of secrets.
            items.iter().try_for_each(|item| check_value(file, "", item))
        }
        Value::String(text)
            if REPOSITORY_KEYS.contains(&key) && credentials::are_in_repository(text) =>
        {
            Err(address_error(file.location()))
        }
        Value::String(text) => check_variable(key, text, format_args!("`{}`", file.location())),
        _ => Ok(()),
    }
}

/// Checks the words of `key`, which may be a command line.
pub fn check_command(key: &str, command: &str, file: &Location) -> Result {
    if credentials::are_in_command(command) {
        return Err(credential_error(key, format_args!("`{file}`")));
    }
    Ok(())
}

pub fn check_key(name: &Text, value: &str) -> Result {
    check_variable(name, value, format_args!("`{}`", name.file()))
}

/// `origin` says where the variable was set.
pub fn check_variable(name: &str, value: &str, origin: impl Display) -> Result {
    if !credentials::are_in_variable(name, value) {
        return Ok(());
    }
    Err(credential_error(name, origin))
}

fn credential_error(name: &str, origin: impl Display) -> Diagnostic {
    Diagnostic::bad_input(format!(
        "`{name}` in {origin} holds a credential, which everyone who has the image could read"
    ))
    .hint(FOR_DOWNLOADS)
    .hint("give a program its token when the image runs, in the environment")
    .hint("if the value is no secret, choose a name that does not say so")
}

pub fn address_error(file: &Location) -> Diagnostic {
    Diagnostic::bad_input(format!("an address in `{file}` holds credentials"))
        .hint("they would reach the lock and the image, so write the address without them")
        .hint(FOR_DOWNLOADS)
}
