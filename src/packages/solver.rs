//! The interface that the solvers of all ecosystems share.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;

use crate::recipe::lock::Package;

/// The input of one run of a solver.
pub struct Problem<'a> {
    pub requirements: &'a BTreeSet<String>,
    /// The solution must contain these packages unchanged.
    pub pinned: &'a [Package],
    pub candidates: Candidates<'a>,
    /// The layer whose script needs the packages, or `None` if they are for the image.
    pub build_layer: Option<&'a str>,
}

/// The packages from which a solver may choose.
#[derive(Clone, Copy)]
pub enum Candidates<'a> {
    /// Everything in the repositories. These versions are kept where that is possible.
    Preferring(&'a [Package]),
    /// Only these packages, which an earlier solution chose.
    Only(&'a [Package]),
}

pub trait Solver {
    /// Returns every package that has to be installed, leaving out what the base image has.
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>>;

    /// Returns those of a layer's `requirements` that the image satisfies with a package which
    /// the layer's script cannot see.
    fn hidden_from_build(
        &self,
        _layer: &str,
        _requirements: &BTreeSet<String>,
    ) -> BTreeSet<String> {
        BTreeSet::new()
    }
}

/// A solver's explanation of why there is no solution.
#[derive(Debug)]
pub struct Unsolvable(pub String);

impl fmt::Display for Unsolvable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsolvable {}
