//! Shares the cores and the memory among the steps that run at once.
//!
//! A script cannot be given more jobs once it runs. So a script that states its cost or memory waits
//! for all the jobs that it can use. Other steps take an equal share of what is free.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::base::parallel::lock;
use crate::recipe::spec::Resources;

/// The memory that a job is assumed to need if its layer does not say.
const DEFAULT_MEMORY_PER_JOB: u64 = 256 << 20;

#[derive(Clone, Copy)]
struct Share {
    jobs: usize,
    memory: u64,
}

pub struct Budget {
    total: Share,
    free: Mutex<Share>,
    freed: Condvar,
}

/// A step's share of the budget, which is given back when it is dropped.
pub struct Reservation<'a> {
    budget: &'a Budget,
    share: Share,
}

impl Share {
    fn jobs_for(self, resources: Resources) -> usize {
        let fitting = self.memory / resources.memory_per_job.unwrap_or(DEFAULT_MEMORY_PER_JOB);
        self.jobs.min(fitting.try_into().unwrap_or(usize::MAX))
    }
}

impl Budget {
    pub fn new(jobs: usize, memory: u64) -> Self {
        let total = Share { jobs, memory };
        Self { total, free: Mutex::new(total), freed: Condvar::new() }
    }

    /// The jobs that a step gets if it has the machine to itself. It gets one even if none fits.
    pub fn max_jobs(&self, resources: Resources) -> usize {
        self.total.jobs_for(resources).max(1)
    }

    /// Waits for a share of the machine. `ready_steps` counts the steps that could run now, including
    /// this one.
    pub fn reserve(&self, resources: Resources, ready_steps: usize) -> Reservation<'_> {
        let max_jobs = self.max_jobs(resources);
        let (least, most) = if resources == Resources::default() {
            (1, max_jobs.div_ceil(ready_steps))
        } else {
            (max_jobs, max_jobs)
        };
        let must_wait =
            |free: &mut Share| free.jobs < self.total.jobs && free.jobs_for(resources) < least;
        let mut free = self
            .freed
            .wait_while(lock(&self.free), must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        let jobs = free.jobs_for(resources).clamp(least, most);
        let memory_per_job = resources.memory_per_job.unwrap_or(DEFAULT_MEMORY_PER_JOB);
        let memory = free.memory.min(memory_per_job.saturating_mul(jobs as u64));
        free.jobs -= jobs;
        free.memory -= memory;
        Reservation { budget: self, share: Share { jobs, memory } }
    }
}

impl Reservation<'_> {
    pub fn jobs(&self) -> usize {
        self.share.jobs
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut free = lock(&self.budget.free);
        free.jobs += self.share.jobs;
        free.memory += self.share.memory;
        self.budget.freed.notify_all();
    }
}
