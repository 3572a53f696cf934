//! Shares the cores and the memory among the steps that run at once.
//!
//! A script cannot be given more jobs once it runs. So one that says what it costs or needs waits for
//! all the jobs that it can use, and others take an equal share of what is free.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::base::parallel::lock;
use crate::recipe::spec::Resources;

/// What a job is taken to need if its layer does not say.
const USUAL_MEMORY: u64 = 256 << 20;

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

pub struct Grant<'a> {
    budget: &'a Budget,
    share: Share,
}

impl Share {
    fn jobs_for(self, demand: Resources) -> usize {
        let fitting = self.memory / demand.memory_per_job.unwrap_or(USUAL_MEMORY);
        self.jobs.min(fitting.try_into().unwrap_or(usize::MAX))
    }
}

impl Budget {
    pub fn new(jobs: usize, memory: u64) -> Self {
        let total = Share { jobs, memory };
        Self { total, free: Mutex::new(total), freed: Condvar::new() }
    }

    /// The jobs that a step gets if it has the machine to itself. One, even where that does not fit.
    pub fn most_for(&self, demand: Resources) -> usize {
        self.total.jobs_for(demand).max(1)
    }

    /// `sharers` counts the steps that could run now, this one among them.
    pub fn take(&self, demand: Resources, sharers: usize) -> Grant<'_> {
        let most = self.most_for(demand);
        let is_long = demand != Resources::default();
        let (least, most) = if is_long { (most, most) } else { (1, most.div_ceil(sharers)) };
        let must_wait =
            |free: &mut Share| free.jobs < self.total.jobs && free.jobs_for(demand) < least;
        let mut free = self
            .freed
            .wait_while(lock(&self.free), must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        let jobs = free.jobs_for(demand).clamp(least, most);
        let memory = free
            .memory
            .min(demand.memory_per_job.unwrap_or(USUAL_MEMORY).saturating_mul(jobs as u64));
        *free = Share { jobs: free.jobs - jobs, memory: free.memory - memory };
        Grant { budget: self, share: Share { jobs, memory } }
    }
}

impl Grant<'_> {
    pub fn jobs(&self) -> usize {
        self.share.jobs
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        let mut free = lock(&self.budget.free);
        *free =
            Share { jobs: free.jobs + self.share.jobs, memory: free.memory + self.share.memory };
        self.budget.freed.notify_all();
    }
}
