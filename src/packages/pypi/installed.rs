//! The Python, and the Python packages, that an image has before any wheel is installed.

use std::collections::BTreeMap;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::metadata::Metadata;
use crate::base::image_path::{join, split};
use crate::format::blob::Stack;
use crate::recipe::spec::Ecosystem;

const PIP_S_OWN: [&str; 4] = ["packaging", "pip", "setuptools", "wheel"];

/// By name.
pub type Distributions = BTreeMap<String, Distribution>;

/// An installed Python package.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Distribution {
    pub name: String,
    pub version: String,
    /// Of its `.dist-info` or `.egg-info`.
    pub path: String,
    pub requires: Vec<String>,
    /// Whether it is for one platform alone.
    pub is_compiled: bool,
}

impl Distribution {
    /// The files in which it states its requirements and its platform.
    pub fn records(&self) -> [String; 4] {
        ["METADATA", "PKG-INFO", "requires.txt", "WHEEL"]
            .map(|name| format!("{}/{name}", self.path))
    }

    /// `read` gives the content of a file, if that is there.
    pub fn with_records(self, read: impl Fn(&str) -> Result<Option<Vec<u8>>>) -> Result<Self> {
        let [metadata, old, requires, wheel] = self
            .records()
            .map(|path| anyhow::Ok(read(&path)?.map(|bytes| bytes.to_str_lossy().into_owned())));
        let fields = metadata?.or(old?).unwrap_or_default();
        let is_compiled = wheel?.is_some_and(|wheel| !wheel.contains("-none-any"));
        Ok(Self {
            requires: Metadata::parse(&fields, requires?.as_deref()).requires,
            is_compiled,
            ..self
        })
    }
}

pub struct BasePython {
    /// As `PATH` finds it, with no leading slash.
    pub path: BString,
    pub version: String,
    pub is_free_threaded: bool,
    pub distributions: Distributions,
    /// Whether it is the distribution's own, with nothing added by pip. It then makes way for conda's.
    pub is_for_the_system: bool,
}

impl BasePython {
    /// The first `python3` on `search_path`.
    pub fn find(base: &Stack, search_path: &str) -> Result<Option<Self>> {
        let candidates =
            search_path.split(':').map(|it| join(it.trim_matches('/').as_bytes(), b"python3"));
        let Some(path) = candidates.into_iter().find(|path| base.tree.follow(path).is_some())
        else {
            return Ok(None);
        };
        let real = base.tree.real_path(&path)?;
        let [prefix, home] = [&path, &real].map(|python| split(split(python).0).0.to_string());
        let in_folder = |folder: &str| {
            let names = base.tree.follow(folder).into_iter().flat_map(|it| it.children.keys());
            names.map(ToString::to_string).collect::<Vec<_>>()
        };
        let is_release = |name: &String| {
            name.strip_prefix("python3.")
                .is_some_and(|it| it.trim_end_matches('t').parse::<u8>().is_ok())
        };
        let linked = |name: &String| {
            base.tree
                .get(format!("{prefix}/lib/{name}"))
                .is_some_and(crate::format::tree::Node::is_directory)
        };
        // A free-threaded Python keeps its library in a folder of its own, whatever its program is called.
        let named = Some(split(&real).1.to_string()).filter(is_release);
        let named = named.map(|name| Some(format!("{name}t")).filter(linked).unwrap_or(name));
        let Some(release) = named.or_else(|| {
            in_folder(&format!("{prefix}/lib")).into_iter().filter(linked).find(is_release)
        }) else {
            return Ok(None);
        };

        let venv = base.read(format!("{prefix}/pyvenv.cfg"))?;
        let sees_home =
            venv.is_none_or(|it| it.contains_str("include-system-site-packages = true"));
        let prefixes = [Some(&home).filter(|_| sees_home), Some(&prefix)].into_iter().flatten();
        let mut distributions = Distributions::new();
        let mut is_for_the_system = home == "usr";
        for prefix in prefixes {
            // Debian and Red Hat have folders of their own. What comes later is first on `sys.path`.
            let system =
                ["lib/python3/dist", "local/lib/*/dist", "local/lib/*/site", "local/lib64/*/site"];
            let folders = ["lib/*/site", "lib64/*/site"]
                .iter()
                .chain(system.iter().filter(|_| prefix == "usr"));
            for folder in
                folders.map(|it| format!("{prefix}/{}-packages", it.replace('*', &release)))
            {
                let mut found = Distributions::new();
                for named in in_folder(&folder)
                    .iter()
                    .filter_map(|name| distribution_in(&format!("{folder}/{name}")))
                {
                    found.insert(named.name.clone(), named.with_records(|path| base.read(path))?);
                }
                let is_of_pip = !folder.starts_with("usr/lib");
                is_for_the_system &=
                    !is_of_pip || found.keys().all(|it| PIP_S_OWN.contains(&it.as_str()));
                distributions.extend(found);
            }
        }
        let header =
            base.read(format!("{home}/include/{release}/patchlevel.h"))?.unwrap_or_default();
        let exact = header
            .lines()
            .find_map(|line| line.strip_prefix(b"#define PY_VERSION ")?.split_str("\"").nth(1));
        let version = exact.map_or(release["python".len()..].trim_end_matches('t').into(), |it| {
            it.to_str_lossy().trim_end_matches('+').into()
        });
        let is_free_threaded = release.ends_with('t');
        Ok(Some(Self { path, version, is_free_threaded, distributions, is_for_the_system }))
    }
}

/// The one that the folder at `path` records, if Python would look there.
pub fn distribution_at(path: &[u8]) -> Option<(String, String)> {
    let (packages, folder) = crate::base::image_path::split(path);
    distribution(str::from_utf8(folder).ok()?).filter(|_| packages.ends_with(b"-packages"))
}

/// The name and the version in `NAME-VERSION.dist-info` or `NAME-VERSION-py3.11.egg-info`.
fn distribution(folder: &str) -> Option<(String, String)> {
    let mut parts =
        folder.strip_suffix(".dist-info").or(folder.strip_suffix(".egg-info"))?.split('-');
    let name = parts.next()?;
    let version = parts.next().filter(|it| it.starts_with(|c: char| c.is_ascii_digit()))?;
    Some((Ecosystem::Pypi.package_in(name), version.into()))
}

/// The one whose records hold the file at `path`. Copies that a package keeps inside itself do not count.
pub fn distribution_in(path: &str) -> Option<Distribution> {
    let (start, rest) = path.split_once("-packages/")?;
    let folder = rest.split('/').next()?;
    let (name, version) = distribution(folder)?;
    Some(Distribution {
        name,
        version,
        path: format!("{start}-packages/{folder}"),
        ..Distribution::default()
    })
}
