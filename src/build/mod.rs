//! Runs a plan: each step that the store has no result for, side by side where the graph allows.

mod bytecode;
mod capture;
mod conflicts;
mod export;
mod forecast;
mod image;
mod inputs;
mod log;
mod schedule;
mod shell;
mod step;
mod task;

use anyhow::Result;

pub use export::{write_layout, write_sif};
pub use forecast::Forecast;
pub use schedule::Progress;
pub use task::run_task;

use crate::engine::Engine;
use crate::plan::{Base, Plan};
use crate::resolve::LockedVariant;

pub struct Build<'a> {
    engine: &'a Engine<'a>,
    pub variants: &'a [LockedVariant],
    pub plan: Plan,
    /// Tells this spec's history from that of others in the store.
    identity: String,
    /// The words after `imgbuild shell` that select this spec.
    spec_arguments: String,
}

impl<'a> Build<'a> {
    pub fn new(
        engine: &'a Engine<'a>,
        variants: &'a [LockedVariant],
        with_tests: bool,
        identity: String,
        spec_arguments: String,
    ) -> Result<Self> {
        let mut plan = Plan::default();
        for LockedVariant { variant, lock, base } in variants {
            let base = base.as_ref().map(|base| Base {
                digest: base.image.digest(),
                env: base.image.config.runtime.variables(),
            });
            plan.add_variant(variant, lock, base.as_ref(), with_tests)?;
            // Layers that disagree are refused now, and not after hours of work.
            variant.startup()?;
        }
        Ok(Self { engine, variants, plan, identity, spec_arguments })
    }
}
