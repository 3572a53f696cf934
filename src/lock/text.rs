//! The lock as a file: sorted TOML with one line for each package, so that diffs are small.

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

use super::{Lock, Resolution};
use crate::diagnostic::Diagnostic;
use crate::spec::{Ecosystem, File};

const FORMAT_VERSION: u32 = 1;

impl Lock {
    /// How every lock file starts.
    pub const HEADING: &str = "# Written by `imgbuild lock`.";

    pub fn parse(file: &File) -> Result<Self, Diagnostic> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }

        let damaged = |error: Diagnostic| {
            error
                .hint("restore the lock from version control, or delete it and run `imgbuild lock`")
        };
        let Header { version } = file.parse().map_err(damaged)?;
        if version != FORMAT_VERSION {
            return Err(Diagnostic::bad_input(format!(
                "`{}` has format version {version}, and this imgbuild reads {FORMAT_VERSION}",
                file.start().file
            ))
            .hint("upgrade imgbuild"));
        }
        let lock: Self = file.parse().map_err(damaged)?;
        // A file's name becomes a path in the sandbox.
        let mut packages =
            Ecosystem::ALL.into_iter().flat_map(|ecosystem| lock.packages(ecosystem));
        if let Some(package) = packages.find(|it| matches!(it.file_name(), "" | "." | "..")) {
            let message = format!("the locked path of `{}` names no file", package.name);
            return Err(damaged(Diagnostic::bad_input(message).at(&file.start())));
        }
        drop(packages);
        Ok(lock)
    }
}

impl Display for Lock {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} Keep it in version control, and do not edit it.", Self::HEADING)?;
        writeln!(f, "version = {FORMAT_VERSION}")?;
        write_list(f, "images", &self.images)?;
        write_list(f, "sources", &self.sources)?;
        for ecosystem in Ecosystem::ALL {
            for resolution in self.resolutions(ecosystem) {
                write_resolution(f, ecosystem.name(), resolution)?;
            }
        }
        Ok(())
    }
}

fn write_resolution(f: &mut Formatter<'_>, table: &str, resolution: &Resolution) -> fmt::Result {
    let Resolution { request, dates, installs, build_installs } = resolution;
    writeln!(f, "\n[[{table}]]")?;
    if let Some(image) = &request.image {
        writeln!(f, "request.image = {}", inline(image))?;
    }
    if !request.present.is_empty() {
        writeln!(f, "request.present = {}", inline(&request.present))?;
    }
    for (name, repo) in &request.repos {
        writeln!(f, "request.repos.{} = {}", key(name), inline(repo))?;
    }
    for (name, layer) in &request.layers {
        writeln!(f, "request.layers.{} = {}", key(name), inline(layer))?;
    }
    for (name, date) in dates {
        writeln!(f, "dates.{} = {}", key(name), inline(date))?;
    }
    for (field, layers) in [("installs", installs), ("build_installs", build_installs)] {
        for (name, packages) in layers {
            write_list(f, &format!("{field}.{}", key(name)), packages)?;
        }
    }
    Ok(())
}

fn write_list(
    f: &mut Formatter<'_>,
    key: &str,
    items: impl IntoIterator<Item: Serialize>,
) -> fmt::Result {
    let lines: Vec<_> = items.into_iter().map(|item| inline(&item)).collect();
    if lines.is_empty() {
        return Ok(());
    }
    writeln!(f, "{key} = [\n  {},\n]", lines.join(",\n  "))
}

fn inline(value: &impl Serialize) -> String {
    let mut text = String::new();
    value.serialize(toml::ser::ValueSerializer::new(&mut text)).expect("a lock's values fit TOML");
    text
}

fn key(name: &str) -> String {
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { name.into() } else { inline(&name) }
}
