//! What solving adds to a spec: the packages that are built from source, and the layers that they need.
//! The lock records it, so that the same graph of layers can be rebuilt without a solver.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::python::Origin;
use crate::base::digest::Digest;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub struct Expansion {
    /// A digest of all the variant's requirements, as they were written.
    pub request: String,
    pub python: Python,
    /// For each layer, the layers that it needs in addition to those in its recipe.
    pub needs: BTreeMap<String, BTreeSet<String>>,
    /// The layers that are left out because the base image provides their content.
    pub without: BTreeSet<String>,
    /// Variables for the added layers. The spec's own `vars` win.
    pub vars: BTreeMap<String, String>,
    /// Whether the user's own index has the target's builds, so that no added layer brings one.
    pub has_own_index: bool,
    pub builds: Vec<SourceBuild>,
    /// Extra version constraints, which exist only while the expansion is being computed.
    #[serde(skip)]
    pub constraints: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Python {
    pub version: String,
    pub from: PythonFrom,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PythonFrom {
    #[default]
    Base,
    Conda,
    Deb,
}

/// One Python package that is built from source.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SourceBuild {
    pub name: String,
    /// The version is empty until the package's metadata has been read.
    pub version: String,
    pub source: Origin,
    /// The layer that builds it.
    pub layer: String,
    /// Whether that layer has a script of its own, which installs the package.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_recipe: bool,
    /// The requirements, as the package's metadata states them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<String>,
    #[serde(flatten)]
    pub setup: BuildSetup,
    /// The build requirements that are only known after running the build backend.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backend_requires: Vec<String>,
    /// Whether it is installed in place, from a folder of the image.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub editable: bool,
    /// The files of a folder that its build reads.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reads: BTreeSet<String>,
    /// The digest of the input from which the metadata was read.
    pub input: Digest,
}

/// What a source's files say about its build, before anything is run.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct BuildSetup {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub backend: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub backend_path: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub build_requires: Vec<String>,
    /// The layers with the compilers, and with the framework that the package is compiled against.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub build_needs: BTreeSet<String>,
    /// The packages of those layers that the package must be built against.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub matches: BTreeSet<String>,
    /// The version that a checkout's last tag gives, if its build would ask git.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tagged_version: Option<String>,
}

impl Expansion {
    pub fn is_empty(&self) -> bool {
        self.needs.is_empty() && self.builds.is_empty()
    }

    pub fn build_for(&self, source: &Origin) -> Option<&SourceBuild> {
        self.builds.iter().find(|build| build.source == *source)
    }
}

impl SourceBuild {
    /// Whether the package's metadata has been read.
    pub fn has_metadata(&self) -> bool {
        !self.version.is_empty()
    }

    /// Whether a requirement names the source, so that no index is searched for the package.
    pub fn is_direct(&self) -> bool {
        !matches!(self.source, Origin::Sdist { .. })
    }

    /// The name of the source in its layer and in the lock.
    pub fn source_name(&self) -> &str {
        self.layer.strip_suffix("-wheel").unwrap_or(&self.name)
    }
}
