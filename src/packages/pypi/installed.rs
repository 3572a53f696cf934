//! The Python, and the Python packages, that an image has before any wheel is installed.

use std::collections::BTreeMap;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::metadata::Metadata;
use crate::base::image_path::{join, split};
use crate::format::blob::BlobStack;
use crate::format::tree::Node;
use crate::recipe::spec::Ecosystem;

/// A system Python that has only these packages from pip counts as unmodified.
const PIP_BOOTSTRAP_PACKAGES: [&str; 4] = ["packaging", "pip", "setuptools", "wheel"];
/// The folders for packages under any prefix, without `-packages`. `*` stands for `python3.N`.
const SITE_FOLDERS: [&str; 2] = ["lib/*/site", "lib64/*/site"];
/// The further folders that Debian and Red Hat have under `/usr`.
const SYSTEM_SITE_FOLDERS: [&str; 4] =
    ["lib/python3/dist", "local/lib/*/dist", "local/lib/*/site", "local/lib64/*/site"];

/// Installed packages by their normalized names.
pub type Distributions = BTreeMap<String, Distribution>;

/// An installed Python package.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Distribution {
    pub name: String,
    pub version: String,
    /// The path of the package's `.dist-info` or `.egg-info`.
    pub path: String,
    pub requires: Vec<String>,
    /// Whether the package is for one platform alone.
    pub is_compiled: bool,
}

impl Distribution {
    /// Returns the paths of the files that state the package's requirements and its platform.
    pub fn metadata_files(&self) -> [String; 4] {
        ["METADATA", "PKG-INFO", "requires.txt", "WHEEL"]
            .map(|name| format!("{}/{name}", self.path))
    }

    /// Fills in what the metadata files say. `read` returns the content of a file, if that exists.
    pub fn with_metadata(self, read: impl Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Self> {
        let [metadata, pkg_info, requires_txt, wheel] = self
            .metadata_files()
            .map(|path| anyhow::Ok(read(&path)?.map(|bytes| bytes.to_str_lossy().into_owned())));
        let fields = metadata?.or(pkg_info?).unwrap_or_default();
        let is_compiled = wheel?.is_some_and(|wheel| !wheel.contains("-none-any"));
        let requires = Metadata::parse(&fields, requires_txt?.as_deref()).requires;
        Ok(Self { requires, is_compiled, ..self })
    }
}

/// A Python in an image's files.
pub struct BasePython {
    /// The path at which `PATH` finds the program, with no leading slash.
    pub path: BString,
    pub version: String,
    pub is_free_threaded: bool,
    pub distributions: Distributions,
    /// Whether this is the Linux distribution's own Python, with nothing added by pip. conda's
    /// Python may then take its place.
    pub is_unmodified_system_python: bool,
}

impl BasePython {
    /// Finds the first `python3` on `search_path`.
    pub fn find(base: &BlobStack, search_path: &str) -> Result<Option<Self>> {
        let path = search_path
            .split(':')
            .map(|folder| join(folder.trim_matches('/').as_bytes(), b"python3"))
            .find(|path| base.tree.follow(path).is_some());
        let Some(path) = path else { return Ok(None) };
        let real_path = base.tree.real_path(&path)?;
        // The two prefixes differ in a virtual environment.
        let prefix = install_prefix(&path);
        let base_prefix = install_prefix(&real_path);
        let Some(library) = library_name(base, &prefix, &real_path) else { return Ok(None) };

        let venv = base.read(format!("{prefix}/pyvenv.cfg"))?;
        let mut folders = Vec::new();
        if venv.is_none_or(|config| config.contains_str("include-system-site-packages = true")) {
            folders.extend(site_folders(&base_prefix, &library));
        }
        folders.extend(site_folders(&prefix, &library));

        let mut distributions = Distributions::new();
        let mut is_unmodified_system_python = base_prefix == "usr";
        // A later folder is earlier on `sys.path`, so its packages replace those found before.
        for folder in folders {
            let found = read_site_folder(base, &folder)?;
            if !folder.starts_with("usr/lib") {
                is_unmodified_system_python &=
                    found.keys().all(|name| PIP_BOOTSTRAP_PACKAGES.contains(&name.as_str()));
            }
            distributions.extend(found);
        }
        Ok(Some(Self {
            path,
            version: read_version(base, &base_prefix, &library)?,
            is_free_threaded: library.ends_with('t'),
            distributions,
            is_unmodified_system_python,
        }))
    }
}

/// Returns `PREFIX` of `PREFIX/bin/python3`.
fn install_prefix(program: &[u8]) -> String {
    let (bin, _) = split(program);
    let (prefix, _) = split(bin);
    prefix.to_string()
}

/// Returns the name of the standard library's folder, such as `python3.12` or `python3.13t`.
fn library_name(base: &BlobStack, prefix: &str, program: &[u8]) -> Option<String> {
    let is_versioned = |name: &str| {
        name.strip_prefix("python3.")
            .is_some_and(|minor| minor.trim_end_matches('t').parse::<u8>().is_ok())
    };
    let is_in_lib =
        |name: &str| base.tree.get(format!("{prefix}/lib/{name}")).is_some_and(Node::is_directory);
    let (_, program) = split(program);
    let program = program.to_string();
    if is_versioned(&program) {
        // A free-threaded Python has a folder of its own, whatever its program is called.
        let free_threaded = format!("{program}t");
        return Some(if is_in_lib(&free_threaded) { free_threaded } else { program });
    }
    list_folder(base, &format!("{prefix}/lib"))
        .into_iter()
        .find(|name| is_in_lib(name) && is_versioned(name))
}

fn site_folders(prefix: &str, library: &str) -> Vec<String> {
    let system: &[&str] = if prefix == "usr" { &SYSTEM_SITE_FOLDERS } else { &[] };
    SITE_FOLDERS
        .iter()
        .chain(system)
        .map(|pattern| format!("{prefix}/{}-packages", pattern.replace('*', library)))
        .collect()
}

fn read_site_folder(base: &BlobStack, folder: &str) -> Result<Distributions> {
    let mut distributions = Distributions::new();
    for name in list_folder(base, folder) {
        if let Some(distribution) = distribution_owning(&format!("{folder}/{name}")) {
            let distribution = distribution.with_metadata(|path| base.read(path))?;
            distributions.insert(distribution.name.clone(), distribution);
        }
    }
    Ok(distributions)
}

/// Reads the exact version from Python's headers. Without them only `3.N` is known.
fn read_version(base: &BlobStack, prefix: &str, library: &str) -> Result<String> {
    let header = base.read(format!("{prefix}/include/{library}/patchlevel.h"))?.unwrap_or_default();
    let exact = header
        .lines()
        .find_map(|line| line.strip_prefix(b"#define PY_VERSION ")?.split_str("\"").nth(1));
    Ok(match exact {
        Some(version) => version.to_str_lossy().trim_end_matches('+').into(),
        None => library["python".len()..].trim_end_matches('t').into(),
    })
}

fn list_folder(base: &BlobStack, folder: &str) -> Vec<String> {
    match base.tree.follow(folder) {
        Some(node) => node.children.keys().map(ToString::to_string).collect(),
        None => Vec::new(),
    }
}

/// Returns a package's name and version, if `path` is its metadata folder in `site-packages`.
pub fn distribution_at(path: &[u8]) -> Option<(String, String)> {
    let (parent, folder) = split(path);
    if !parent.ends_with(b"-packages") {
        return None;
    }
    parse_metadata_folder(str::from_utf8(folder).ok()?)
}

/// Returns the name and the version in `NAME-VERSION.dist-info` or `NAME-VERSION-py3.11.egg-info`.
fn parse_metadata_folder(folder: &str) -> Option<(String, String)> {
    let mut parts =
        folder.strip_suffix(".dist-info").or(folder.strip_suffix(".egg-info"))?.split('-');
    let name = parts.next()?;
    let version = parts.next().filter(|part| part.starts_with(|c: char| c.is_ascii_digit()))?;
    Some((Ecosystem::Pypi.package_name(name), version.into()))
}

/// Returns the package whose metadata folder contains `path`. Vendored packages do not count.
pub fn distribution_owning(path: &str) -> Option<Distribution> {
    let (start, rest) = path.split_once("-packages/")?;
    let folder = rest.split('/').next()?;
    let (name, version) = parse_metadata_folder(folder)?;
    Some(Distribution {
        name,
        version,
        path: format!("{start}-packages/{folder}"),
        ..Distribution::default()
    })
}
