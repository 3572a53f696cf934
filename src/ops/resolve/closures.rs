//! Solves a request as a whole, and then shares the answer out among its layers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::packages::{Candidates, Problem, Solver};
use crate::recipe::lock::{Package, Request, Resolution};

/// Solving all layers together gives an image one version of each package. Each layer's closure is
/// then found among just those.
pub fn solve(
    solver: &mut impl Solver,
    request: Request,
    preferred: &[Package],
) -> Result<Resolution> {
    let all_asks = request.layers.values().flat_map(|layer| layer.asks.iter().cloned()).collect();
    let chosen = Vec::from_iter(answer(
        solver,
        &Problem {
            asks: &all_asks,
            pinned: &[],
            candidates: Candidates::Preferring(preferred),
            builder: None,
        },
    )?);

    // `needs` is transitive, so a layer has more of them than any layer that it needs.
    let mut layers: Vec<_> = request.layers.iter().collect();
    layers.sort_by_key(|(_, layer)| layer.needs.len());
    let mut installs = BTreeMap::new();
    for (name, layer) in &layers {
        let beneath = union(&installs, &layer.needs);
        let closure = answer(
            solver,
            &Problem {
                asks: &layer.asks,
                pinned: &beneath,
                candidates: Candidates::Only(&chosen),
                builder: None,
            },
        )?;
        insert_new(&mut installs, name, closure, &beneath);
    }

    let mut build_installs = BTreeMap::new();
    let preferred = [&chosen, preferred].concat();
    for (name, layer) in layers {
        let seen = union(&installs, layer.build_sees.iter().chain(&layer.needs).chain([name]));
        let asks = &layer.build_asks | &solver.unseen(name, &layer.asks);
        let candidates = Candidates::Preferring(&preferred);
        let closure = answer(
            solver,
            &Problem { asks: &asks, pinned: &seen, candidates, builder: Some(name) },
        )?;
        insert_new(&mut build_installs, name, closure, &seen);
    }
    Ok(Resolution { request, dates: BTreeMap::new(), installs, build_installs })
}

fn answer(solver: &mut impl Solver, problem: &Problem<'_>) -> Result<BTreeSet<Package>> {
    if problem.asks.is_empty() {
        return Ok(BTreeSet::new());
    }
    Ok(solver.solve(problem)?.into_iter().collect())
}

type Installs = BTreeMap<String, Vec<Package>>;

fn union<'a>(installs: &Installs, layers: impl IntoIterator<Item = &'a String>) -> Vec<Package> {
    let packages = layers.into_iter().filter_map(|name| installs.get(name)).flatten();
    Vec::from_iter(packages.cloned().collect::<BTreeSet<_>>())
}

fn insert_new(
    installs: &mut Installs,
    layer: &str,
    closure: BTreeSet<Package>,
    beneath: &[Package],
) {
    let new: Vec<_> = closure.into_iter().filter(|package| !beneath.contains(package)).collect();
    if !new.is_empty() {
        installs.insert(layer.into(), new);
    }
}
