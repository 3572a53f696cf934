//! What locking, building and moving images work with.

use std::num::NonZero;
use std::sync::OnceLock;

use anyhow::Result;

use crate::base::event::Observer;
use crate::net::fetch::Fetcher;
use crate::storage::scratch::Scratch;
use crate::storage::store::Store;
use crate::system::config::Config;

#[derive(Clone, Copy)]
pub struct Options {
    pub jobs: Option<NonZero<usize>>,
    pub offline: bool,
    pub plain_http: bool,
}

pub struct Context<'a> {
    pub config: &'a Config,
    pub store: &'a Store,
    pub fetcher: Fetcher<'a>,
    pub observer: &'a dyn Observer,
    pub jobs: NonZero<usize>,
    scratch: OnceLock<Scratch>,
}

impl Context<'_> {
    /// Opens the store for `work`. Call it once in a process.
    pub fn run<T>(
        options: Options,
        observer: &dyn Observer,
        work: impl FnOnce(&Context<'_>) -> Result<T>,
    ) -> Result<T> {
        let jobs = options.jobs.unwrap_or_else(crate::system::resource_limits::cpus);
        rayon::ThreadPoolBuilder::new().num_threads(jobs.get()).build_global()?;
        let mut config = Config::load()?;
        config.plain_http = options.plain_http;
        let (config, store) = (&config, &Store::open(&config.store)?);
        let fetcher = Fetcher::new(config, store, observer, options.offline);
        work(&Context { config, store, fetcher, observer, jobs, scratch: OnceLock::new() })
            .inspect(|_| store.close_layers())
    }

    /// Opened on first use: moving images needs none.
    pub fn scratch(&self) -> Result<&Scratch> {
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch);
        }
        let scratch = Scratch::open(&self.config.scratch)?;
        Ok(self.scratch.get_or_init(|| scratch))
    }
}
