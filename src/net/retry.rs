//! Decides whether a failed request is tried again, and how long to wait first.

use std::time::Duration;

use anyhow::{Error, Result};

use super::stall;
use crate::base::diagnostic::Diagnostic;

/// How many attempts in a row may fail without getting further than an earlier one.
const MAX_ATTEMPTS: u32 = 5;
/// A transfer that has passed [`LARGE_TRANSFER`] bytes is worth about a minute of waiting.
const MAX_ATTEMPTS_FOR_LARGE_TRANSFER: u32 = 9;
const LARGE_TRANSFER: u64 = 100 << 20;
const FIRST_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_mins(1);
/// The longest that the delays between all attempts can be together.
pub const MAX_TOTAL_DELAY: Duration = MAX_DELAY.saturating_mul(MAX_ATTEMPTS - 1);

/// Why one attempt failed. The `?` operator makes any other error a fatal one.
pub enum AttemptError {
    /// Trying again may help.
    Transient {
        error: Error,
        /// The delay that the server asked for.
        retry_after: Option<Duration>,
    },
    Fatal(Error),
}

impl AttemptError {
    pub fn transient(error: impl Into<Error>) -> Self {
        Self::Transient { error: error.into(), retry_after: None }
    }
}

impl<E: Into<Error>> From<E> for AttemptError {
    fn from(error: E) -> Self {
        Self::Fatal(error.into())
    }
}

/// Counts failed attempts, and doubles the delay after each.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
    /// How many of the failures were timeouts, which take far longer than others.
    stalls: u32,
    /// The most bytes that any attempt has reached.
    best_progress: u64,
}

impl Backoff {
    /// Sleeps until it is time to try again, or returns the error with `label` as its context.
    ///
    /// `progress` is how many bytes the transfer has reached. A new best starts the count again.
    pub fn wait(&mut self, error: AttemptError, label: &str, progress: u64) -> Result<()> {
        let (error, retry_after) = match error {
            AttemptError::Fatal(error) => return Err(error.context(label.to_owned())),
            AttemptError::Transient { error, retry_after } => (error, retry_after),
        };
        let earlier_stalls = if progress > self.best_progress { 0 } else { self.stalls };
        self.stalls = earlier_stalls + u32::from(stall::is_stall(&error));
        if self.stalls >= stall::MAX_STALLS {
            return Err(error.context(stall::error(label)));
        }
        self.failures = if progress > self.best_progress { 1 } else { self.failures + 1 };
        self.best_progress = self.best_progress.max(progress);
        let max_attempts = if self.best_progress > LARGE_TRANSFER {
            MAX_ATTEMPTS_FOR_LARGE_TRANSFER
        } else {
            MAX_ATTEMPTS
        };
        if self.failures >= max_attempts {
            let message = format!("{label} failed {max_attempts} times");
            // An error that names its own remedy is no fault of the network.
            if error.downcast_ref::<Diagnostic>().is_some_and(|cause| !cause.hints.is_empty()) {
                return Err(error.context(message));
            }
            return Err(error.context(
                Diagnostic::failure(message).hint(
                    "check the network and `https_proxy`, or name a mirror under `[mirrors]`",
                ),
            ));
        }
        let delay = retry_after.unwrap_or(FIRST_DELAY * (1 << (self.failures - 1)));
        std::thread::sleep(delay.min(MAX_DELAY));
        Ok(())
    }
}

/// Calls `attempt` until it succeeds or [`Backoff`] gives up. `label` names the server in errors.
pub fn retry<T>(label: &str, mut attempt: impl FnMut() -> Result<T, AttemptError>) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => backoff.wait(error, label, 0)?,
        }
    }
}
