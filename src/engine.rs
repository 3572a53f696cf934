//! What locking and building work with.

use std::num::NonZero;

use anyhow::Result;

use crate::config::Config;
use crate::event::Observer;
use crate::fetch::{Fetcher, Mirrors};
use crate::scratch::Scratch;
use crate::store::Store;

pub struct Engine<'a> {
    pub config: &'a Config,
    pub store: &'a Store,
    pub scratch: &'a Scratch,
    pub fetcher: Fetcher<'a>,
    pub observer: &'a dyn Observer,
    pub jobs: usize,
}

impl Engine<'_> {
    /// Opens the store and the scratch space for `work`. Call it once in a process.
    pub fn run<T>(
        jobs: Option<NonZero<usize>>,
        offline: bool,
        observer: &dyn Observer,
        work: impl FnOnce(&Engine<'_>) -> Result<T>,
    ) -> Result<T> {
        let jobs = jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
        rayon::ThreadPoolBuilder::new().num_threads(jobs).build_global()?;
        let config = &Config::load()?;
        let (store, scratch) = (&Store::open(&config.store)?, &Scratch::open(&config.scratch)?);
        let fetcher = Fetcher::new(Mirrors::new(config), store, observer, offline);
        work(&Engine { config, store, scratch, fetcher, observer, jobs })
    }
}
