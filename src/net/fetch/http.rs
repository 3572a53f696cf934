//! What every HTTP exchange has in common: the client, and when to try again.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use reqwest::Certificate;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::RETRY_AFTER;
use url::{Host, Url};

use crate::base::diagnostic::Diagnostic;

/// Attempts in a row that get no further than an earlier one.
const ATTEMPTS: u32 = 5;
/// A transfer that has got past [`PROGRESS`] bytes is worth a minute's wait.
const ATTEMPTS_AFTER_PROGRESS: u32 = 9;
const PROGRESS: u64 = 100 << 20;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_mins(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// For an answer, and for each read. A caching proxy is silent while it fetches a large file.
pub const SILENCE_TIMEOUT: Duration = Duration::from_mins(3);

/// It honours the proxy variables and `SSL_CERT_FILE`, and sends no credentials across a redirect to
/// another origin. Make it only when it is needed: that fails on a machine with no CA certificates.
pub fn client(server: &Url, extra_roots: Vec<Certificate>) -> Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("imgbuild/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(SILENCE_TIMEOUT)
        .tls_certs_merge(extra_roots)
        .referer(false)
        .no_gzip()
        .no_zstd();
    // A proxy's loopback is not ours.
    let builder = if is_loopback(server) { builder.no_proxy() } else { builder };
    builder.build().map_err(|error| {
        Error::new(error).context(
            Diagnostic::failure("cannot set up HTTPS")
                .hint("install the CA certificates, or set `SSL_CERT_FILE`"),
        )
    })
}

pub fn offline_error() -> Diagnostic {
    Diagnostic::failure("it needs the network, and `--offline` is set")
        .hint("run once without `--offline` on a machine that shares this store, or use `imgbuild bundle`")
}

pub enum AttemptError {
    /// Trying again may help.
    Passing {
        error: Error,
        retry_after: Option<Duration>,
    },
    Final(Error),
}

impl AttemptError {
    pub fn passing(error: impl Into<Error>) -> Self {
        Self::Passing { error: error.into(), retry_after: None }
    }
}

impl<E: Into<Error>> From<E> for AttemptError {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

/// Sends a request once. A lost connection and a busy server are passing setbacks.
pub fn send(request: RequestBuilder) -> Result<Response, AttemptError> {
    // An address can hold a signature or a password.
    let response = request.send().map_err(|error| match Error::new(error.without_url()) {
        error if format!("{error:#}").contains("invalid peer certificate") => AttemptError::Final(
            error.context(Diagnostic::failure("the server's certificate is not trusted").hint(
                "add its CA to `SSL_CERT_FILE`, or for a registry put it in ~/.config/containers/certs.d/HOST/ca.crt",
            )),
        ),
        error => AttemptError::passing(error),
    })?;
    let status = response.status();
    if !status.is_server_error() && ![408, 429].contains(&status.as_u16()) {
        return Ok(response);
    }
    let seconds = header(&response, RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
    Err(AttemptError::Passing {
        error: anyhow!("the server answered {status}"),
        retry_after: seconds.map(Duration::from_secs),
    })
}

pub fn header(response: &Response, name: impl reqwest::header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Counts setbacks, and waits longer after each.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
    furthest: u64,
}

impl Backoff {
    /// Returns when it is time to try again. Getting further than before, to `reached`, starts the count anew.
    pub fn wait(&mut self, setback: AttemptError, subject: &str, reached: u64) -> Result<()> {
        let (error, retry_after) = match setback {
            AttemptError::Final(error) => return Err(error.context(subject.to_owned())),
            AttemptError::Passing { error, retry_after } => (error, retry_after),
        };
        self.failures = if reached > self.furthest { 1 } else { self.failures + 1 };
        self.furthest = self.furthest.max(reached);
        let attempts = if self.furthest > PROGRESS { ATTEMPTS_AFTER_PROGRESS } else { ATTEMPTS };
        if self.failures >= attempts {
            return Err(error.context(
                Diagnostic::failure(format!("{subject} failed {attempts} times")).hint(
                    "check the network and `https_proxy`, or name a mirror under `[mirrors]`",
                ),
            ));
        }
        std::thread::sleep(
            retry_after.unwrap_or(FIRST_WAIT * (1 << (self.failures - 1))).min(LONGEST_WAIT),
        );
        Ok(())
    }
}

pub fn retry<T>(subject: &str, mut attempt: impl FnMut() -> Result<T, AttemptError>) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(setback) => backoff.wait(setback, subject, 0)?,
        }
    }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}
