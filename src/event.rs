//! What the library tells whoever watches it work. Only the CLI prints.

use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Event<'a> {
    Note(&'a str),
    /// A batch of downloads, which a `DownloadEnded` closes. `bytes` is 0 if it is not known.
    DownloadQueued {
        files: usize,
        bytes: u64,
    },
    DownloadAdvanced {
        bytes: u64,
    },
    DownloadEnded,
    Started {
        label: &'a str,
    },
    /// The latest line of a running activity's log.
    Logged {
        label: &'a str,
        line: &'a str,
    },
    Ended {
        label: &'a str,
        took: Duration,
        ok: bool,
    },
}

pub trait Observer: Sync {
    fn notify(&self, event: Event<'_>);
}

/// Runs `work` between a `Started` and an `Ended` event.
pub fn activity<T>(
    observer: &dyn Observer,
    label: &str,
    work: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let start = std::time::Instant::now();
    observer.notify(Event::Started { label });
    let result = work();
    observer.notify(Event::Ended { label, took: start.elapsed(), ok: result.is_ok() });
    result
}
