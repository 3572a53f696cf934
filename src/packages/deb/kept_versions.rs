//! Keeps as many locked versions as apt can. apt obeys a pin or fails, and cannot merely prefer one.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::packages::solver::Unsolvable;
use crate::recipe::lock::Package;

/// `solve` is given the packages to pin. Of two versions in `locked`, the first counts.
pub fn solve_keeping(
    locked: &[Package],
    solve: impl Fn(&[Package]) -> Result<Vec<Package>>,
) -> Result<Vec<Package>> {
    let try_solve = |pins: &[Package]| match solve(pins) {
        Err(error) if error.is::<Unsolvable>() && !pins.is_empty() => Ok(None),
        solved => solved.map(Some),
    };
    if let Some(solution) = try_solve(locked)? {
        return Ok(solution);
    }
    let mut solution = solve(&[])?;
    let groups = groups_that_moved(locked, &solution);
    let mut kept = Vec::new();
    let mut untried = vec![&groups[..]];
    while let Some(batch) = untried.pop() {
        let pins = [&kept[..], &batch.concat()].concat();
        if let Some(better) = try_solve(&pins)? {
            solution = better;
            kept = pins;
        } else if batch.len() > 1 {
            let (first, second) = batch.split_at(batch.len() / 2);
            untried.extend([second, first]);
        }
    }
    Ok(solution)
}

/// Lists the locked packages that `newest` lacks, by their version. The packages that come from one
/// source share a version, and often can only be kept together.
fn groups_that_moved(locked: &[Package], newest: &[Package]) -> Vec<Vec<Package>> {
    let by_name: BTreeMap<_, _> =
        locked.iter().rev().map(|package| (&package.name, package)).collect();
    let mut by_version: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for package in by_name.into_values().filter(|package| !newest.contains(package)) {
        by_version.entry(&package.version).or_default().push(package.clone());
    }
    by_version.into_values().collect()
}
