//! Gets one address into one file, through dropped connections and busy servers.

use std::fs::File;
use std::io::Read;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{CONTENT_RANGE, RANGE};
use url::Url;

use super::http::{self, AttemptError, Backoff};
use super::mirrors::redacted;
use super::partial_file::PartialFile;
use crate::base::event::{Event, Observer};
use crate::base::parallel::lock;

const LARGEST_PAGE: u64 = 64 << 20;

/// The server says that it has no such file.
#[derive(Debug)]
pub struct Missing(String);

impl std::fmt::Display for Missing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

/// A way to a server that wants more than a plain request, such as a registry with its tokens.
pub trait Gateway: Send + Sync {
    fn send(
        &self,
        url: &Url,
        request: &dyn Fn(&Client) -> Result<RequestBuilder>,
    ) -> Result<Response, AttemptError>;
}

pub struct Downloader<'a> {
    /// One for the network, and one for loopback.
    clients: [Mutex<Option<Client>>; 2],
    observer: &'a dyn Observer,
    pub offline: bool,
    cancelled: AtomicBool,
}

impl Gateway for Downloader<'_> {
    fn send(
        &self,
        url: &Url,
        request: &dyn Fn(&Client) -> Result<RequestBuilder>,
    ) -> Result<Response, AttemptError> {
        let mut slot = lock(&self.clients[usize::from(http::is_loopback(url))]);
        let client = slot.clone().map_or_else(|| http::client(url, Vec::new()), Ok)?;
        *slot = Some(client.clone());
        drop(slot);
        http::send(request(&client)?)
    }
}

impl<'a> Downloader<'a> {
    pub fn new(observer: &'a dyn Observer, offline: bool) -> Self {
        Self { clients: Default::default(), observer, offline, cancelled: AtomicBool::new(false) }
    }

    pub fn permit(&self, url: &Url) -> Result<()> {
        ensure!(!self.offline || url.scheme() == "file", http::offline_error());
        Ok(())
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// With a known `size` it goes on from what `intake` holds, since a hash will show
    /// whether the pieces fit, and stops one byte past that size.
    pub fn download(
        &self,
        url: &Url,
        via: Option<&dyn Gateway>,
        intake: &mut PartialFile<'_>,
        size: Option<u64>,
    ) -> Result<()> {
        self.permit(url)?;
        let held = |intake: &PartialFile<'_>| if size.is_some() { intake.size() } else { 0 };
        let mut backoff = Backoff::default();
        loop {
            let from = held(intake);
            if size.is_some_and(|size| from > 0 && from >= size) {
                return Ok(());
            }
            match self.attempt(url, via.unwrap_or(self), intake, from, size) {
                Ok(()) => return Ok(()),
                Err(setback) => backoff.wait(setback, &redacted(url), held(intake))?,
            }
        }
    }

    pub fn page(&self, url: &Url) -> Result<(Url, String)> {
        self.permit(url)?;
        http::retry(&redacted(url), || {
            let (_, response) = request(url, self, 0)?;
            let mut base = response.url().clone();
            // Its links need the credentials that it needed.
            if base.origin() == url.origin() {
                base.set_username(url.username()).and(base.set_password(url.password())).ok();
            }
            let mut page = Vec::new();
            let read = response.take(LARGEST_PAGE).read_to_end(&mut page);
            read.map_err(|error| AttemptError::passing(without_address(error)))?;
            Ok((base, String::from_utf8_lossy(&page).into()))
        })
    }

    fn attempt(
        &self,
        url: &Url,
        via: &dyn Gateway,
        intake: &mut PartialFile<'_>,
        from: u64,
        size: Option<u64>,
    ) -> Result<(), AttemptError> {
        self.check_cancelled()?;
        let (start, body): (u64, Box<dyn Read>) = if url.scheme() == "file" {
            (0, Box::new(open_local(url)?))
        } else {
            let (start, response) = request(url, via, from)?;
            (start, Box::new(response))
        };
        if start == 0 {
            intake.start_again()?;
        }
        let mut body =
            body.take(size.map_or(u64::MAX, |size| size.saturating_sub(start).saturating_add(1)));
        let mut buffer = vec![0; 1 << 18];
        loop {
            self.check_cancelled()?;
            let read = body
                .read(&mut buffer)
                .map_err(|error| AttemptError::passing(without_address(error)))?;
            if read == 0 {
                return Ok(());
            }
            intake.append(&buffer[..read]).context("cannot save it in the store")?;
            self.observer.notify(Event::TransferAdvanced { bytes: read as u64 });
        }
    }

    fn check_cancelled(&self) -> Result<()> {
        ensure!(!self.cancelled.load(Ordering::Relaxed), "the build has stopped");
        Ok(())
    }
}

/// After a redirect, the address may be a signed one.
fn without_address(error: std::io::Error) -> anyhow::Error {
    error.downcast::<reqwest::Error>().map_or_else(Into::into, |error| error.without_url().into())
}

/// Asks for the bytes from `from` on. Returns where the answer's body really starts.
fn request(url: &Url, via: &dyn Gateway, from: u64) -> Result<(u64, Response), AttemptError> {
    let response = via.send(url, &|client| {
        let request = client.get(url.clone());
        Ok(if from > 0 { request.header(RANGE, format!("bytes={from}-")) } else { request })
    })?;
    let answer = format!("the server answered {}", response.status());
    let starts_there = http::header(&response, CONTENT_RANGE)
        .is_some_and(|it| it.starts_with(&format!("bytes {from}-")));
    match response.status() {
        StatusCode::OK => Ok((0, response)),
        StatusCode::PARTIAL_CONTENT if starts_there => Ok((from, response)),
        StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if from > 0 => {
            request(url, via, 0)
        }
        // Object stores answer 403 for a file that they lack.
        StatusCode::NOT_FOUND | StatusCode::GONE | StatusCode::FORBIDDEN => {
            Err(Missing(answer).into())
        }
        _ => Err(anyhow!(answer).into()),
    }
}

fn open_local(url: &Url) -> Result<File> {
    let path = url.to_file_path().map_err(|()| anyhow!("it is not a local path"))?;
    File::open(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => Missing("there is no such file".into()).into(),
        _ => error.into(),
    })
}
