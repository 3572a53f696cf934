//! Sends blobs, in chunks where the registry takes them, so that a broken upload goes on.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::blocking::{Body, Response};
use reqwest::header::{CONTENT_RANGE, CONTENT_TYPE, LOCATION, RANGE};
use reqwest::{Method, StatusCode};
use url::Url;

use super::connection::Connection;
use super::{Repository, refusal};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Direction, Event, transfers};
use crate::base::parallel::side_by_side;
use crate::net::fetch::Gateway;
use crate::net::fetch::http::{self, AttemptError, Backoff, SILENCE_TIMEOUT};

const CONNECTIONS: usize = 4;
/// The most that a lost connection wastes, where the registry keeps what came before.
const CHUNK_SIZE: u64 = 64 << 20;
/// Below nginx's default limit on a request.
const SMALLEST_CHUNK: u64 = 512 << 10;
/// A request is given up if it is slower than this, in bytes a second.
const SLOWEST_RATE: u64 = 50_000;
/// What registries publish as their limit on a blob.
const KNOWN_LIMITS: [(&str, u64); 1] = [("ghcr.io", 10_000_000_000)];

pub struct Upload {
    pub digest: Digest,
    pub size: u64,
    pub path: PathBuf,
}

impl Upload {
    pub fn of(blob: &crate::format::oci::Descriptor, path: PathBuf) -> Self {
        Self { digest: blob.digest, size: blob.size, path }
    }
}

impl Repository<'_> {
    /// Sends those of `blobs` that the registry lacks, and returns how many bytes they have.
    pub fn upload(&self, blobs: &[Upload]) -> Result<u64> {
        let connection = self.connection()?;
        let mut missing: Vec<&Upload> = Vec::new();
        for blob in blobs {
            if missing.iter().all(|it| it.digest != blob.digest)
                && !self.has_blob(&connection, blob.digest)?
            {
                self.check_limit(blob)?;
                missing.push(blob);
            }
        }
        missing.sort_by_key(|blob| std::cmp::Reverse(blob.size));
        let bytes = missing.iter().map(|blob| blob.size).sum();
        transfers(self.fetcher.observer, Direction::Up, missing.len(), bytes, || {
            side_by_side(missing.len(), CONNECTIONS, |number| {
                let blob = missing[number];
                let mut sender = Sender {
                    repository: self,
                    connection: &connection,
                    blob,
                    chunk: Some(CHUNK_SIZE),
                    confirmed: None,
                    reached: 0,
                };
                sender.run().with_context(|| format!("cannot send the blob {}", blob.digest))
            })
        })?;
        Ok(bytes)
    }

    /// Sends a small blob, by way of the store.
    pub fn upload_bytes(&self, bytes: &[u8]) -> Result<u64> {
        let digest = self.fetcher.store.add_bytes(bytes)?;
        let size = bytes.len() as u64;
        self.upload(&[Upload { digest, size, path: self.fetcher.store.blob_path(digest) }])
    }

    fn has_blob(&self, connection: &Connection, digest: Digest) -> Result<bool> {
        let url = connection.url(&format!("blobs/{digest}"));
        http::retry(&self.subject(), || {
            Ok(connection.send(&url, &|client| Ok(client.head(url.clone())))?.status().is_success())
        })
    }

    fn check_limit(&self, blob: &Upload) -> Result<()> {
        let registry = &self.name.registry;
        let set = self.fetcher.config.registries.get(registry).and_then(|it| it.max_blob_size);
        let known = KNOWN_LIMITS.iter().find(|(host, _)| host == registry).map(|(_, limit)| *limit);
        let limit = set.or(known).unwrap_or(u64::MAX);
        ensure!(
            blob.size <= limit,
            too_large(&format!("a blob has {} bytes, and `{registry}` takes {limit}", blob.size))
        );
        Ok(())
    }
}

fn too_large(message: &str) -> Diagnostic {
    Diagnostic::failure(message).hint(
        "raise the registry's limit; a SIF can also go as an OCI image, whose blobs hold about 2 GiB",
    )
}

/// One blob on its way.
struct Sender<'a> {
    repository: &'a Repository<'a>,
    connection: &'a Connection,
    blob: &'a Upload,
    /// `None` once the registry has refused chunks.
    chunk: Option<u64>,
    /// How far the session has come, if its last chunk was taken.
    confirmed: Option<u64>,
    /// The furthest that any session has come.
    reached: u64,
}

impl Sender<'_> {
    fn run(&mut self) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut session = (self.blob.size > CHUNK_SIZE)
            .then(|| self.repository.fetcher.store.note(&self.note_subject()))
            .flatten();
        loop {
            match self.advance(&mut session) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(setback) => {
                    backoff.wait(setback, &self.repository.subject(), self.reached)?;
                    // It may be the answer that was lost.
                    if self.repository.has_blob(self.connection, self.blob.digest)? {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// The store remembers where an upload stands, for the run after one that was killed.
    fn note_subject(&self) -> impl serde::Serialize {
        ("upload", self.connection.url(""), self.blob.digest)
    }

    /// Sends the next piece, and says whether it was the last.
    fn advance(&mut self, session: &mut Option<Url>) -> Result<bool, AttemptError> {
        let (url, offset) = self.position(session)?;
        let rest = self.blob.size - offset;
        let (response, length, is_last) = match self.chunk {
            Some(chunk) if rest > chunk || offset > 0 && rest > 0 => {
                (self.send(&Method::PATCH, &url, offset, rest.min(chunk)), rest.min(chunk), false)
            }
            _ => {
                let mut url = url;
                url.query_pairs_mut().append_pair("digest", &self.blob.digest.to_string());
                (self.send(&Method::PUT, &url, offset, rest), rest, true)
            }
        };
        // A proxy that finds a body too large may hang up before its answer is read.
        let response = response
            .inspect_err(|_| self.chunk = self.chunk.map(|it| (it / 4).max(SMALLEST_CHUNK)))?;
        match response.status() {
            // ECR answers a chunk with 201.
            status if status.is_success() => {
                self.report(offset + length);
                self.confirmed = Some(offset + length);
                *session = location(&response).or(session.take());
                if self.blob.size > CHUNK_SIZE {
                    self.repository
                        .fetcher
                        .store
                        .set_note(&self.note_subject(), &session.as_ref().filter(|_| !is_last))?;
                }
                Ok(is_last)
            }
            StatusCode::PAYLOAD_TOO_LARGE if length > SMALLEST_CHUNK && self.chunk.is_some() => {
                self.chunk = Some((length / 4).max(SMALLEST_CHUNK));
                Ok(false)
            }
            StatusCode::PAYLOAD_TOO_LARGE => Err(too_large(&format!(
                "the registry does not take a blob of {} bytes",
                self.blob.size
            ))
            .into()),
            // The session has expired.
            StatusCode::NOT_FOUND => Err(AttemptError::passing(refusal(response))),
            _ if !is_last => {
                self.chunk = None;
                Ok(false)
            }
            _ => Err(refusal(response).into()),
        }
    }

    /// Where to send to, and how much is there. Asking first also renews a token before a body is
    /// wasted on it. A session that the registry has forgotten is started again.
    fn position(&mut self, session: &mut Option<Url>) -> Result<(Url, u64), AttemptError> {
        let confirmed = self.confirmed.take();
        if let Some(url) = session.clone().filter(|_| self.chunk.is_some()) {
            let response = self.connection.send(&url, &|client| Ok(client.get(url.clone())))?;
            let last = http::header(&response, RANGE)
                .and_then(|it| it.rsplit_once('-')?.1.parse::<u64>().ok());
            // `0-0` is also how registries write that nothing has come.
            let stated = last.filter(|&last| {
                response.status().is_success() && (1..self.blob.size).contains(&last)
            });
            // Not every registry answers the question.
            if let Some(offset) = confirmed.or(stated.map(|last| last + 1)) {
                return Ok((session.insert(location(&response).unwrap_or(url)).clone(), offset));
            }
            // docker-registry 2 drops an upload whose last chunk was cut.
            let warning = format!(
                "the registry has dropped a part of {}; sending it again",
                self.blob.digest.short()
            );
            self.repository.fetcher.observer.notify(Event::Warning(&warning));
        }
        let start = self.connection.url("blobs/uploads/");
        let response = self
            .connection
            .send(&start, &|client| Ok(client.post(start.clone()).header("content-length", 0)))?;
        if !response.status().is_success() {
            return Err(refusal(response).into());
        }
        let url = location(&response)
            .ok_or_else(|| anyhow!("the registry named no place for the upload"))?;
        Ok((session.insert(url).clone(), 0))
    }

    fn send(
        &self,
        method: &Method,
        url: &Url,
        offset: u64,
        length: u64,
    ) -> Result<Response, AttemptError> {
        self.connection.send(url, &|client| {
            let mut file: File = fs_err::File::open(&self.blob.path)?.into();
            file.seek(SeekFrom::Start(offset))?;
            // The closing request waits while the registry hashes the whole blob.
            let timeout =
                SILENCE_TIMEOUT + Duration::from_secs((length + offset / 200) / SLOWEST_RATE);
            let mut request = client.request(method.clone(), url.clone()).timeout(timeout);
            if *method == Method::PATCH {
                request =
                    request.header(CONTENT_RANGE, format!("{offset}-{}", offset + length - 1));
            }
            Ok(request
                .header(CONTENT_TYPE, "application/octet-stream")
                .body(Body::sized(file.take(length), length)))
        })
    }

    fn report(&mut self, reached: u64) {
        let bytes = reached.saturating_sub(self.reached);
        self.reached += bytes;
        self.repository.fetcher.observer.notify(Event::TransferAdvanced { bytes });
    }
}

fn location(response: &Response) -> Option<Url> {
    response.url().join(http::header(response, LOCATION)?).ok()
}
