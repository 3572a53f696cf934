//! Where an image's files come from. imgbuild writes no solver: each ecosystem's own chooses.

pub mod conda;
pub mod deb;
pub mod pypi;

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::recipe::lock::Package;

/// One question to a solver.
pub struct Problem<'a> {
    pub asks: &'a BTreeSet<String>,
    /// These are in the answer, as they are.
    pub pinned: &'a [Package],
    pub candidates: Candidates<'a>,
    /// The layer whose script these are for, if they are not for the image.
    pub builder: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub enum Candidates<'a> {
    /// All that the repositories have, keeping these versions where that is possible.
    Preferring(&'a [Package]),
    /// Only these, which an earlier answer chose.
    Only(&'a [Package]),
}

pub trait Solver {
    /// Every package that has to be installed. What the base image holds is not among them.
    fn solve(&mut self, problem: &Problem<'_>) -> Result<Vec<Package>>;

    /// Those of a layer's `asks` that the image meets with a package which the layer's script does not see.
    fn unseen(&self, _builder: &str, _asks: &BTreeSet<String>) -> BTreeSet<String> {
        BTreeSet::new()
    }
}

/// A solver's explanation of why there is no answer.
#[derive(Debug)]
pub struct Unsolvable(pub String);

impl std::fmt::Display for Unsolvable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsolvable {}

/// Runs a program inside the sandbox, where its output goes to the step's log.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run `{program}`"))?;
    ensure!(status.success(), "`{program}` failed with {status}");
    Ok(())
}
