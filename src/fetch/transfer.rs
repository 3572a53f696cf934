//! Gets one address into one file, through dropped connections and busy servers.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_RANGE, RANGE, RETRY_AFTER};
use url::Url;

use super::mirrors::redacted;
use crate::diagnostic::Diagnostic;
use crate::event::{Event, Observer};

/// Attempts in a row that get no further than an earlier one.
const ATTEMPTS: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_mins(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// For an answer, and for each read. A caching proxy is silent while it fetches a large file.
const SILENCE_TIMEOUT: Duration = Duration::from_mins(3);

/// The server says that it has no such file.
#[derive(Debug)]
pub struct Missing(String);

impl std::fmt::Display for Missing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

enum Setback {
    Passing { error: Error, retry_after: Option<Duration> },
    Final(Error),
}

impl Setback {
    fn passing(error: impl Into<Error>) -> Self {
        Self::Passing { error: error.into(), retry_after: None }
    }
}

impl<E: Into<Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

pub struct Client<'a> {
    /// Made on first use: that fails on a machine with no CA certificates.
    http: OnceLock<reqwest::Result<reqwest::blocking::Client>>,
    observer: &'a dyn Observer,
    offline: bool,
    cancelled: AtomicBool,
}

impl<'a> Client<'a> {
    pub fn new(observer: &'a dyn Observer, offline: bool) -> Self {
        Self { http: OnceLock::new(), observer, offline, cancelled: AtomicBool::new(false) }
    }

    pub fn permit(&self, url: &Url) -> Result<()> {
        ensure!(
            !self.offline || url.scheme() == "file",
            Diagnostic::failure("it needs the network, and `--offline` is set")
                .hint("run once without `--offline` on a machine that shares this store")
        );
        Ok(())
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Fills `file`. With a known `size` it goes on from what the file holds, since a hash will show
    /// whether the pieces fit, and stops one byte past that size.
    pub fn transfer(&self, url: &Url, file: &File, size: Option<u64>) -> Result<()> {
        self.permit(url)?;
        let (mut failures, mut furthest) = (0, file.metadata()?.len());
        if size.is_some_and(|size| size > 0 && furthest >= size) {
            return Ok(());
        }
        loop {
            let (error, retry_after) = match self.attempt(url, file, size) {
                Ok(()) => return Ok(()),
                Err(Setback::Final(error)) => return Err(error.context(redacted(url))),
                Err(Setback::Passing { error, retry_after }) => (error, retry_after),
            };
            let reached = file.metadata()?.len();
            failures = if size.is_some() && reached > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(reached);
            if failures == ATTEMPTS {
                return Err(error.context(
                    Diagnostic::failure(format!("{} failed {ATTEMPTS} times", redacted(url))).hint(
                        "check the network and `https_proxy`, or name a mirror under `[mirrors]`",
                    ),
                ));
            }
            std::thread::sleep(
                retry_after.unwrap_or(FIRST_WAIT * (1 << (failures - 1))).min(LONGEST_WAIT),
            );
        }
    }

    fn attempt(&self, url: &Url, mut file: &File, size: Option<u64>) -> Result<(), Setback> {
        self.check_cancelled()?;
        let held = if size.is_some() { file.metadata()?.len() } else { 0 };
        let (start, body): (u64, Box<dyn Read>) = if url.scheme() == "file" {
            (0, Box::new(open_local(url)?))
        } else {
            let (start, response) = self.request(url, held)?;
            (start, Box::new(response))
        };
        file.set_len(start)?;
        file.seek(SeekFrom::Start(start))?;
        let mut body = body.take(size.map_or(u64::MAX, |size| size.saturating_sub(start) + 1));
        let mut buffer = vec![0; 1 << 16];
        loop {
            self.check_cancelled()?;
            let read = body.read(&mut buffer).map_err(Setback::passing)?;
            if read == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..read]).context("cannot save it")?;
            self.observer.notify(Event::DownloadAdvanced { bytes: read as u64 });
        }
    }

    fn check_cancelled(&self) -> Result<()> {
        ensure!(!self.cancelled.load(Ordering::Relaxed), "the build has stopped");
        Ok(())
    }

    /// Asks for the bytes from `from` on. Returns where the answer's body really starts.
    fn request(&self, url: &Url, from: u64) -> Result<(u64, Response), Setback> {
        let mut request = self.http()?.get(url.clone());
        if from > 0 {
            request = request.header(RANGE, format!("bytes={from}-"));
        }
        let response = request.send().map_err(|error| Setback::passing(error.without_url()))?;
        let header = |name| response.headers().get(name)?.to_str().ok();
        let status = response.status();
        let answer = format!("the server answered {status}");
        match status {
            StatusCode::OK => Ok((0, response)),
            StatusCode::PARTIAL_CONTENT
                if header(CONTENT_RANGE)
                    .is_some_and(|it| it.starts_with(&format!("bytes {from}-"))) =>
            {
                Ok((from, response))
            }
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if from > 0 => {
                self.request(url, 0)
            }
            // Object stores answer 403 for a file that they lack.
            StatusCode::NOT_FOUND | StatusCode::GONE | StatusCode::FORBIDDEN => {
                Err(Missing(answer).into())
            }
            _ if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
                let seconds = header(RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
                Err(Setback::Passing {
                    error: anyhow!(answer),
                    retry_after: seconds.map(Duration::from_secs),
                })
            }
            _ => Err(anyhow!(answer).into()),
        }
    }

    fn http(&self) -> Result<&reqwest::blocking::Client> {
        let client = self.http.get_or_init(|| {
            reqwest::blocking::Client::builder()
                .user_agent(concat!("imgbuild/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                .timeout(SILENCE_TIMEOUT)
                .no_gzip()
                .no_zstd()
                .build()
        });
        match client {
            Ok(client) => Ok(client),
            Err(error) => bail!(
                Diagnostic::failure(format!("cannot set up HTTPS: {error}"))
                    .hint("install the CA certificates, or set `SSL_CERT_FILE`")
            ),
        }
    }
}

fn open_local(url: &Url) -> Result<File> {
    let path = url.to_file_path().map_err(|()| anyhow!("it is not a local path"))?;
    File::open(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => Missing("there is no such file".into()).into(),
        _ => error.into(),
    })
}
