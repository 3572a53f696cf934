//! Requirements that say where a package is: a repository, an archive or a folder.

use std::fmt;
use std::path::Path;

use anyhow::{Result, bail};
use pep508_rs::{ExtraName, ExtraOperator, MarkerExpression, MarkerTree};
use serde::{Deserialize, Serialize};

use super::pypi_entry::{parse_marker, parse_requirement};
use super::{Importer, Pyproject};
use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::packages::Ecosystem;
use crate::recipe::spec::repo::url;
use crate::recipe::spec::spanned::{Location, Spanned, Text};

const ARCHIVE_ENDINGS: [&str; 6] = [".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip"];

/// Where the source of a package is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Origin {
    /// An sdist on an index, as `NAME==VERSION`.
    Sdist { pypi: String },
    Git {
        git: String,
        rev: String,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        subdirectory: String,
    },
    Url {
        url: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sha256: Option<String>,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        subdirectory: String,
    },
    /// A folder or an archive. The path is relative to the spec's folder.
    Path { path: String },
}

/// A requirement that names the source of its package.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DirectRequirement {
    /// The package's name, if the requirement states it.
    pub name: Option<String>,
    pub extras: Vec<String>,
    pub marker: Option<String>,
    pub origin: Origin,
    /// Whether the package's own requirements have been added to the layer already.
    #[serde(rename = "is_read")]
    pub has_dependencies_added: bool,
}

impl Origin {
    /// The path, if the source is a local folder.
    pub fn folder(&self) -> Option<&str> {
        match self {
            Self::Path { path } if !is_archive(path) => Some(path),
            _ => None,
        }
    }

    pub fn is_wheel(&self) -> bool {
        matches!(self, Self::Path { path } if Path::new(path).extension() == Some("whl".as_ref()))
    }

    pub fn subdirectory(&self) -> &str {
        match self {
            Self::Git { subdirectory, .. } | Self::Url { subdirectory, .. } => subdirectory,
            Self::Sdist { .. } | Self::Path { .. } => "",
        }
    }

    /// Guesses the package's name from its address.
    pub fn likely_name(&self) -> String {
        let (Self::Sdist { pypi: address }
        | Self::Git { git: address, .. }
        | Self::Url { url: address, .. }
        | Self::Path { path: address }) = self;
        let address = match self.subdirectory() {
            "" => address,
            subdirectory => subdirectory,
        };
        let last = address.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let stem = if is_archive(last) { last.split('-').next().unwrap_or(last) } else { last };
        let name = Ecosystem::Pypi.package_name(stem.trim_end_matches(".git"));
        if name.is_empty() || !name.is_ascii() { "project".into() } else { name }
    }

    /// Parses an address as pip writes it, with its fragment. Returns `None` for a path.
    fn from_address(written: &Text) -> Result<Option<Self>, Diagnostic> {
        let (address, _) = written.split_once('#').unwrap_or((written, ""));
        let subdirectory = fragment(written, "subdirectory").unwrap_or_default();
        if let Some(repository) = address.strip_prefix("git+") {
            // An `@` before the path belongs to a login.
            let host = repository.find("://").map_or(0, |at| at + 3);
            let path = repository[host..].find(['/', ':']).map_or(0, |at| host + at);
            let (git, rev) = match repository[path..].rfind('@') {
                Some(at) => (&repository[..path + at], &repository[path + at + 1..]),
                None => (repository, "HEAD"),
            };
            return Ok(Some(Self::Git { git: git.into(), rev: rev.into(), subdirectory }));
        }
        match address.split_once("://").map(|(scheme, _)| scheme) {
            None | Some("file") => Ok(None),
            Some("http" | "https") => Ok(Some(Self::Url {
                url: url(&written.with(address.to_owned()))?.into(),
                sha256: fragment(written, "sha256"),
                subdirectory,
            })),
            Some(scheme) => Err(written
                .error(format!("imgbuild cannot fetch `{scheme}` addresses"))
                .hint("write `git+https://…`, the address of an archive, or a path")),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Git { git, rev, .. } => write!(f, "git+{git}@{rev}"),
            Self::Sdist { pypi: text }
            | Self::Url { url: text, .. }
            | Self::Path { path: text } => f.write_str(text),
        }
    }
}

fn fragment(address: &str, key: &str) -> Option<String> {
    let (_, fragment) = address.split_once('#')?;
    let mut pairs = fragment.split('&').filter_map(|pair| pair.split_once('='));
    pairs.find(|(name, _)| *name == key).map(|(_, value)| value.to_owned())
}

fn file_name(address: &str) -> &str {
    address.split(['#', '?']).next().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
}

fn is_archive(address: &str) -> bool {
    let name = file_name(address).to_lowercase();
    ARCHIVE_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

fn is_remote_wheel(address: &str) -> bool {
    address.starts_with("http") && Path::new(file_name(address)).extension() == Some("whl".as_ref())
}

/// Splits `NAME[EXTRA, …]` into the name and the extras.
fn split_extras(text: &str) -> (&str, Vec<String>) {
    let Some((start, extras)) =
        text.trim().strip_suffix(']').and_then(|rest| rest.rsplit_once('['))
    else {
        return (text.trim(), Vec::new());
    };
    let extras = extras.split(',').map(|extra| Ecosystem::Pypi.package_name(extra));
    (start.trim(), extras.filter(|extra| !extra.is_empty()).collect())
}

/// Whether `marker` has a term `extra == NAME`.
fn requires_an_extra(marker: &MarkerTree) -> bool {
    marker
        .to_dnf()
        .iter()
        .flatten()
        .any(|term| matches!(term, MarkerExpression::Extra { operator: ExtraOperator::Equal, .. }))
}

/// A requirement with an address, in any of pip's spellings.
struct UrlRequirement<'a> {
    name: Option<String>,
    extras: Vec<String>,
    address: &'a str,
    marker: Option<String>,
}

impl<'a> UrlRequirement<'a> {
    /// Returns `None` for a requirement that is looked up on an index.
    fn parse(entry: &'a str) -> Option<Self> {
        let entry = entry.split(" --").next()?;
        let (specifier, marker) = match entry.split_once(';') {
            Some((specifier, marker)) => (specifier, Some(marker.trim().to_owned())),
            None => (entry, None),
        };
        let is_name = |name: &str| {
            !name.contains(['/', ':'])
                && !name.starts_with('.')
                && !is_archive(split_extras(name).0)
        };
        let (named, address, extras) = match specifier.split_once('@') {
            Some((name, address)) if is_name(name) => (Some(name.into()), address.trim(), vec![]),
            _ if is_name(specifier) => return None,
            _ => {
                let (address, extras) = split_extras(specifier);
                (fragment(address, "egg"), address, extras)
            }
        };
        let (name, more) = split_extras(named.as_deref().unwrap_or_default());
        let name = Some(Ecosystem::Pypi.package_name(name)).filter(|name| !name.is_empty());
        Some(Self { name, extras: [extras, more].concat(), address, marker })
    }

    /// Returns the requirement as `NAME @ URL`, if it is for a wheel that uv can download.
    fn as_wheel(&self, entry: &Text) -> Result<Option<Text>, Diagnostic> {
        if !is_remote_wheel(self.address) {
            return Ok(None);
        }
        url(&entry.with(self.address.to_owned()))?;
        let name = file_name(self.address).split('-').next().unwrap_or_default();
        let is_named = !entry.starts_with(self.address);
        Ok(Some(if is_named { entry.clone() } else { entry.with(format!("{name} @ {entry}")) }))
    }
}

/// Checks an entry of `build.pypi`, and spells it as uv needs it.
pub fn build_requirement(entry: &Text) -> Result<Text, Diagnostic> {
    let Some(parsed) = UrlRequirement::parse(entry) else { return Ok(entry.clone()) };
    parsed.as_wheel(entry)?.ok_or_else(|| {
        entry
            .error("a package for the build only comes from an index, or is a wheel's address")
            .hint("list it under `pypi` in a layer of its own, and put that in `build_needs`")
    })
}

impl Importer<'_> {
    /// Adds one requirement. A path in it is relative to the folder of `beside`.
    pub fn requirement(&mut self, entry: &Text, beside: &Location) -> Result<()> {
        let mut options = entry.split(" --").skip(1);
        if let Some(option) =
            options.find(|option| !option.replace(' ', "=").starts_with("hash=sha256:"))
        {
            let name = option.split([' ', ':']).next().unwrap_or_default();
            bail!(
                entry
                    .error(format!("`--{name}` cannot follow a requirement"))
                    .hint("only `--hash=sha256:…` can; an index has a line of its own")
            );
        }
        let Some(parsed) = UrlRequirement::parse(entry) else { return self.by_name(entry) };
        if let Some(wheel) = parsed.as_wheel(entry)? {
            self.layer.pypi.image.push(wheel);
            return Ok(());
        }
        let UrlRequirement { name, extras, address, marker } = parsed;
        if let Some(Err(error)) = marker.as_deref().map(parse_marker) {
            bail!(entry.error(format!("its marker cannot be read: {error}")));
        }
        let stated = name.as_ref().and_then(|name| self.layer.declared.origins.get(name));
        let origin = match (stated, Origin::from_address(&entry.with(address.to_owned()))?) {
            (Some(origin), _) => origin.value.clone(),
            (None, Some(origin)) => origin,
            (None, None) => self.local_origin(&entry.with(address.to_owned()), beside)?,
        };
        self.direct(entry.with(DirectRequirement {
            name,
            extras,
            marker,
            origin,
            has_dependencies_added: false,
        }))
    }

    fn by_name(&mut self, entry: &Text) -> Result<()> {
        let name = Ecosystem::Pypi.package_name(entry);
        let (Some(origin), Some(requirement)) =
            (self.layer.declared.origins.get(&name), parse_requirement(entry))
        else {
            self.layer.pypi.image.push(entry.clone());
            return Ok(());
        };
        let marker = requirement.marker.try_to_string();
        if let Origin::Url { url, .. } = &origin.value
            && is_remote_wheel(url)
        {
            let marker = marker.map(|marker| format!(" ; {marker}")).unwrap_or_default();
            let wheel = entry.with(format!("{name} @ {url}{marker}"));
            self.layer.pypi.image.extend([entry.clone(), wheel]);
            return Ok(());
        }
        let extras = requirement.extras.iter().map(ToString::to_string).collect();
        let origin = origin.value.clone();
        self.direct(entry.with(DirectRequirement {
            name: Some(name),
            extras,
            marker,
            origin,
            has_dependencies_added: false,
        }))
    }

    pub(super) fn direct(&mut self, direct: Spanned<DirectRequirement>) -> Result<()> {
        if self.layer.declared.direct.contains(&direct) {
            return Ok(());
        }
        // A member of a workspace can say where its own requirements come from.
        if !direct.value.has_dependencies_added
            && let Some(folder) = direct.value.origin.folder()
        {
            let folder = self.spec.location().sibling(folder);
            self.read_if_present(&folder.inside("setup.py"))?;
            if let Some(file) = self.read_if_present(&folder.inside("pyproject.toml"))? {
                self.uv_sources(&Pyproject::parse(&file)?, &file, &direct.value.extras)?;
            }
        }
        self.layer.declared.direct.push(direct);
        Ok(())
    }

    /// Resolves a path against the folder of `beside`, and then against the project. pip resolves
    /// it against its working folder, which for most people is the project.
    fn local_origin(&self, address: &Text, beside: &Location) -> Result<Origin> {
        let written = address.split('#').next().unwrap_or_default();
        let written = match url::Url::parse(written).map(|url| url.to_file_path()) {
            Ok(Ok(path)) if written.starts_with("file:/") => path,
            _ => written.trim_start_matches("file:").into(),
        };
        let written = written.join(fragment(address, "subdirectory").unwrap_or_default());
        let written = written.components().as_path();
        let is_package = |location: &Location| {
            let has = |name| self.finder.has_file(&location.inside(name));
            self.finder.has_file(location) || has("pyproject.toml") || has("setup.py")
        };
        let candidates = [beside.sibling(written), self.finder.root().inside(written)];
        // A bundle has its archives elsewhere, and a missing one is reported when it is read.
        let archive = is_archive(&written.to_string_lossy()).then_some(&candidates[0]);
        if let Some(location) = candidates.iter().find(|location| is_package(location)).or(archive)
        {
            return Ok(Origin::Path { path: self.path_from_spec(location)? });
        }
        let error = address.error(format!("there is no Python package at `{}`", written.display()));
        bail!(error.hint(if address.starts_with("file:/") {
            "if it names the machine on which `pip freeze` ran, write `NAME==VERSION`, as `pip list --format=freeze` does"
        } else {
            "name an archive, or a folder that has a `pyproject.toml` or a `setup.py`"
        }))
    }

    /// Adds what the package of `direct` requires, given the lines of its metadata.
    pub fn add_metadata_requirements(
        &mut self,
        direct: &Spanned<DirectRequirement>,
        name: &str,
        requires: &[String],
    ) -> Result<()> {
        let extras: Vec<ExtraName> =
            direct.value.extras.iter().filter_map(|extra| extra.parse().ok()).collect();
        let condition = direct.value.marker.as_deref().and_then(|marker| parse_marker(marker).ok());
        for line in requires {
            let Some(mut requirement) = parse_requirement(line) else {
                bail!(direct.error(format!("`{name}` requires `{line}`, which is no requirement")));
            };
            requirement.marker = requirement.marker.simplify_extras(&extras);
            // The chosen extras are gone from the marker, so any that is left was not chosen.
            if requires_an_extra(&requirement.marker) {
                continue;
            }
            requirement.marker.and(condition.clone().unwrap_or(MarkerTree::TRUE));
            if requirement.marker.is_false() {
                continue;
            }
            if requirement.name.as_ref() == name {
                let extras = requirement.extras.iter().map(ToString::to_string).collect();
                let marker = requirement.marker.try_to_string();
                let more = DirectRequirement {
                    extras,
                    marker,
                    has_dependencies_added: false,
                    ..direct.value.clone()
                };
                self.direct(direct.with(more))?;
            } else {
                self.requirement(&direct.with(requirement.to_string()), direct.file())?;
            }
        }
        Ok(())
    }
}
