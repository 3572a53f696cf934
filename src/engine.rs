//! What locking, building and moving images work with.

use std::num::NonZero;
use std::sync::OnceLock;

use anyhow::Result;

use crate::config::Config;
use crate::event::Observer;
use crate::fetch::Fetcher;
use crate::scratch::Scratch;
use crate::store::Store;

#[derive(Clone, Copy)]
pub struct Options {
    pub jobs: Option<NonZero<usize>>,
    pub offline: bool,
    pub plain_http: bool,
}

pub struct Engine<'a> {
    pub config: &'a Config,
    pub store: &'a Store,
    pub fetcher: Fetcher<'a>,
    pub observer: &'a dyn Observer,
    pub jobs: NonZero<usize>,
    scratch: OnceLock<Scratch>,
}

impl Engine<'_> {
    /// Opens the store for `work`. Call it once in a process.
    pub fn run<T>(
        options: Options,
        observer: &dyn Observer,
        work: impl FnOnce(&Engine<'_>) -> Result<T>,
    ) -> Result<T> {
        let jobs = options.jobs.unwrap_or_else(crate::limits::cpus);
        rayon::ThreadPoolBuilder::new().num_threads(jobs.get()).build_global()?;
        let mut config = Config::load()?;
        config.plain_http = options.plain_http;
        let (config, store) = (&config, &Store::open(&config.store)?);
        let fetcher = Fetcher::new(config, store, observer, options.offline);
        work(&Engine { config, store, fetcher, observer, jobs, scratch: OnceLock::new() })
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
