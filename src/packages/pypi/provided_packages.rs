//! Python packages that an image gets from somewhere other than an index, as the solver sees them.

use std::collections::BTreeMap;

use pep508_rs::{MarkerEnvironment, Requirement};

use super::metadata::{applicable_requirements, is_satisfied_by};

/// A package that comes from the base image, from conda, from a layer or from a direct requirement.
#[derive(Clone)]
pub struct PresentPackage {
    pub version: String,
    pub requires: Vec<String>,
    /// Where the package comes from, worded for error messages.
    pub provider: String,
    /// The layer that has the package, or `None` if every layer sees it.
    pub layer: Option<String>,
    pub kind: PresentKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PresentKind {
    /// The package is installed, and a wheel replaces it if another version is required.
    Preferred,
    /// The package is installed, and nothing may replace it.
    Fixed,
    /// A layer installs the package. A layer that requires it gets only its dependencies.
    Supplied,
    /// A wheel is built of the package, and a layer that requires it installs that wheel.
    Built,
}

impl PresentPackage {
    /// Whether the package came with the base image or with conda.
    pub fn is_preinstalled(&self) -> bool {
        matches!(self.kind, PresentKind::Preferred | PresentKind::Fixed)
    }

    /// Returns the package's requirements that `present` satisfies. A requirement that conda or a
    /// vendor left unsatisfied is not repaired.
    pub fn satisfied_requirements(
        &self,
        present: &BTreeMap<String, Self>,
        markers: &MarkerEnvironment,
    ) -> Vec<Requirement> {
        let mut requirements = applicable_requirements(&self.requires, markers);
        requirements.retain(|requirement| {
            present
                .get(requirement.name.as_ref())
                .is_some_and(|other| is_satisfied_by(requirement, &other.version))
        });
        requirements
    }
}
