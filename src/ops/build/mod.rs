//! Runs a plan: each step that the store has no result for, side by side where the graph allows.

mod bytecode;
mod cache_lookup;
mod capture;
mod conda_activation;
mod copied_bytecode;
mod explain;
mod failure_hints;
mod file_conflicts;
mod gpu_check;
mod image;
mod inputs;
mod log;
mod package_metadata;
mod pip_check;
mod repeat;
mod resource_budget;
mod resume;
mod sandbox_task;
mod schedule;
mod shared_cache;
mod shell;
mod slurm;
mod sources;
mod step;

use anyhow::Result;

pub use explain::Explanation;
pub use package_metadata::probe;
pub use repeat::sweep_memory;
pub use sandbox_task::{run_task, try_sandbox};
pub use schedule::Progress;
pub use shared_cache::CacheAddress;
pub use slurm::Cluster;

use crate::ops::Context;
use crate::ops::resolve::LockedVariant;
use crate::recipe::plan::{Base, Plan, VariantInputs};
use shared_cache::Cache;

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
    context: &'a Context<'a>,
    variants: &'a [LockedVariant],
    caches: Vec<Cache<'a>>,
    options: Options,
    naming: Naming,
    pub plan: Plan,
}

impl<'a> Build<'a> {
    pub fn new(
        context: &'a Context<'a>,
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
                &VariantInputs { variant, lock, base: base.as_ref(), record: record.digest() },
                !options.skips_tests,
            )?;
            // Layers that disagree are refused now, and not after hours of work.
            variant.startup()?;
        }
        let caches = caches.into_iter().map(|address| Cache::new(context, address)).collect();
        Ok(Self { context, variants, caches, options, naming, plan })
    }
}
