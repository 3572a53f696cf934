//! How long to wait for a server that has taken the connection and then sends nothing.

use std::io;
use std::num::NonZero;
use std::time::Duration;

use anyhow::{Error, Result};

use crate::base::diagnostic::Diagnostic;
use crate::system::host;

/// A caching proxy is silent while it fetches a large file, so this is not shorter.
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(1);
/// A connection can die in silence, so a server that stalls gets one more.
pub const MAX_STALLS: u32 = 2;
const VARIABLE: &str = "IMGBUILD_HTTP_TIMEOUT";

/// How long to wait for a response, and for each read of its body.
pub fn timeout() -> Result<Duration> {
    let Some(value) = host::variable(VARIABLE) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds: NonZero<u16> = value.to_string_lossy().trim().parse().map_err(|_| {
        Diagnostic::bad_input(format!("`{VARIABLE}` is `{}`", value.display()))
            .hint("set it to a number of seconds from 1 to 65535")
    })?;
    Ok(Duration::from_secs(seconds.get().into()))
}

pub fn is_stall(error: &Error) -> bool {
    match error.downcast_ref::<reqwest::Error>() {
        Some(error) => error.is_timeout() && !error.is_connect(),
        None => error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::TimedOut),
    }
}

/// `label` names the server.
pub fn error(label: &str) -> Diagnostic {
    Diagnostic::failure(format!("{label} has stopped answering"))
        .hint("run the command again, check `https_proxy`, or name a mirror under `[mirrors]`")
        .hint(format!("for a slow proxy, wait longer with `{VARIABLE}=600`"))
}
