//! Runs a plan: each step that the store has no result for, side by side where the graph allows.

mod activation;
mod batches;
mod budget;
mod bytecode;
mod cache;
mod capture;
mod conflicts;
mod copied_bytecode;
mod failure;
mod forecast;
mod image;
mod inputs;
mod log;
mod probe;
mod repeat;
mod requirements;
mod resume;
mod schedule;
mod shell;
mod sources;
mod spread;
mod step;
mod survey;
mod task;
mod verdict;

use anyhow::Result;

pub use cache::CacheAddress;
pub use forecast::Forecast;
pub use probe::probe;
pub use repeat::sweep_memory;
pub use schedule::Progress;
pub use spread::Cluster;
pub use task::{run_task, try_sandbox};

use crate::engine::Engine;
use crate::plan::{Base, Plan, Subject};
use crate::resolve::LockedVariant;
use cache::Cache;

#[derive(Clone, Copy, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag of its own")]
pub struct Options {
    pub skips_tests: bool,
    pub skips_check: bool,
    pub writes_cache: bool,
    pub resumes: bool,
    /// Whether its project is gone afterwards, so that nothing can be resumed or entered.
    pub is_transient: bool,
}

/// How a build is called, in its images and in messages.
pub struct Naming {
    pub title: String,
    /// Tells this spec's history from that of others in the store.
    pub identity: String,
    /// The words after `imgbuild shell` that select this spec.
    pub shell_arguments: String,
    /// The words after `imgbuild make`, less the target, that build an image again from its recipe.
    pub rebuild_arguments: Vec<String>,
}

pub struct Build<'a> {
    engine: &'a Engine<'a>,
    variants: &'a [LockedVariant],
    caches: Vec<Cache<'a>>,
    options: Options,
    naming: Naming,
    pub plan: Plan,
}

impl<'a> Build<'a> {
    pub fn new(
        engine: &'a Engine<'a>,
        variants: &'a [LockedVariant],
        caches: Vec<CacheAddress>,
        options: Options,
        naming: Naming,
    ) -> Result<Self> {
        let mut plan = Plan::default();
        for LockedVariant { variant, lock, base, record } in variants {
            let base = base.as_ref().map(|base| Base {
                digest: base.image.digest(),
                env: base.image.config.runtime.variables(),
            });
            plan.add_variant(
                &Subject { variant, lock, base: base.as_ref(), record: record.digest() },
                !options.skips_tests,
            )?;
            // Layers that disagree are refused now, and not after hours of work.
            variant.startup()?;
        }
        let caches = caches.into_iter().map(|address| Cache::new(engine, address)).collect();
        Ok(Self { engine, variants, caches, options, naming, plan })
    }
}
