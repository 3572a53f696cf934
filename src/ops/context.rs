//! What operations work with: the settings, the store, the downloader and the observer.

use std::num::NonZero;
use std::sync::OnceLock;

use anyhow::Result;

use super::request::RuntimeLimits;
use crate::base::event::Observer;
use crate::net::fetch::Fetcher;
use crate::storage::scratch::Scratch;
use crate::storage::store::Store;
use crate::system::config::Config;
use crate::system::resource_limits;

/// What every command gets. It opens nothing, since some commands must work where there is no store.
pub struct GlobalContext<'a> {
    pub observer: &'a dyn Observer,
    /// Whether a registry may be reached without HTTPS.
    pub plain_http: bool,
}

/// An open store, and all that goes with it.
pub struct Context<'a> {
    pub config: &'a Config,
    pub store: &'a Store,
    pub fetcher: Fetcher<'a>,
    pub observer: &'a dyn Observer,
    pub jobs: NonZero<usize>,
    scratch: OnceLock<Scratch>,
}

impl GlobalContext<'_> {
    /// Opens the store for `work`. It sets up the global thread pool, so a process can call it only once.
    pub(super) fn with_store<T>(
        &self,
        limits: RuntimeLimits,
        work: impl FnOnce(&Context<'_>) -> Result<T>,
    ) -> Result<T> {
        let jobs = limits.jobs.unwrap_or_else(resource_limits::cpus);
        rayon::ThreadPoolBuilder::new().num_threads(jobs.get()).build_global()?;
        let mut config = Config::load()?;
        config.plain_http = self.plain_http;
        let store = Store::open(&config.store)?;
        let context = Context {
            config: &config,
            store: &store,
            fetcher: Fetcher::new(&config, &store, self.observer, limits.offline),
            observer: self.observer,
            jobs,
            scratch: OnceLock::new(),
        };
        let result = work(&context)?;
        store.close_blobs();
        Ok(result)
    }
}

impl Context<'_> {
    /// The scratch space is opened on first use, since moving images needs none.
    pub fn scratch(&self) -> Result<&Scratch> {
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch);
        }
        let scratch = Scratch::open(&self.config.scratch)?;
        Ok(self.scratch.get_or_init(|| scratch))
    }
}
