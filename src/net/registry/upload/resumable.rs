//! Sends one blob in chunks, so that an upload resumes after a lost connection or a killed run.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::blocking::{Body, Response};
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, LOCATION, RANGE};
use reqwest::{Method, StatusCode};
use url::Url;

use super::Upload;
use crate::base::diagnostic::Diagnostic;
use crate::base::event::Event;
use crate::net::fetch::http;
use crate::net::registry::Repository;
use crate::net::registry::auth::Session;
use crate::net::registry::error_response::ErrorResponse;
use crate::net::retry::{AttemptError, Backoff};

/// A lost connection wastes at most this much, if the registry keeps the earlier chunks.
pub const CHUNK_SIZE: u64 = 64 << 20;
/// This is below nginx's default limit on the size of a request.
const MIN_CHUNK_SIZE: u64 = 512 << 10;
/// A registry may move a blob to its final place before it answers.
const RESPONSE_TIMEOUT: Duration = Duration::from_mins(1);
/// A slower request times out.
const MIN_BYTES_PER_SECOND: u64 = 50_000;

pub struct ResumableUpload<'a> {
    repository: &'a Repository<'a>,
    session: &'a Session,
    blob: &'a Upload,
    /// Where the registry takes the next request of this upload, once it has started.
    location: Option<Url>,
    /// It is `None` once the registry has refused chunks.
    chunk_size: Option<u64>,
    /// The end of the last chunk, if the registry accepted that chunk.
    confirmed_offset: Option<u64>,
    /// The furthest offset that any attempt has reached.
    progress: u64,
}

#[derive(Clone, Copy)]
enum Status {
    InProgress,
    Complete,
}

impl<'a> ResumableUpload<'a> {
    pub fn new(repository: &'a Repository<'a>, session: &'a Session, blob: &'a Upload) -> Self {
        Self {
            repository,
            session,
            blob,
            location: None,
            chunk_size: Some(CHUNK_SIZE),
            confirmed_offset: None,
            progress: 0,
        }
    }

    pub fn run(mut self) -> Result<()> {
        if self.blob.size > CHUNK_SIZE {
            self.location = self.repository.fetcher.store.note(&self.note_key());
        }
        let mut backoff = Backoff::default();
        loop {
            match self.send_next() {
                Ok(Status::Complete) => return Ok(()),
                Ok(Status::InProgress) => {}
                Err(error) => {
                    backoff.wait(error, &self.repository.label(), self.progress)?;
                    // The blob may have arrived, and only the response been lost.
                    if self.repository.has_blob(self.blob.digest)? {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// The store keeps the upload's location under this key, in case this run is killed.
    fn note_key(&self) -> impl serde::Serialize + use<> {
        ("upload", self.session.endpoint.url(""), self.blob.digest)
    }

    /// Sends the next chunk, or the request that completes the upload.
    fn send_next(&mut self) -> Result<Status, AttemptError> {
        let (mut url, offset) = match self.resume()? {
            Some(position) => position,
            None => (self.start()?, 0),
        };
        self.location = Some(url.clone());
        let remaining = self.blob.size - offset;
        let (method, length, status) = match self.chunk_size {
            Some(chunk_size) if remaining > chunk_size || (offset > 0 && remaining > 0) => {
                (Method::PATCH, remaining.min(chunk_size), Status::InProgress)
            }
            _ => {
                url.query_pairs_mut().append_pair("digest", &self.blob.digest.to_string());
                (Method::PUT, remaining, Status::Complete)
            }
        };
        // A proxy that finds a body too large may hang up before its response is read.
        let response = self
            .send_range(&method, &url, offset, length)
            .inspect_err(|_| self.chunk_size = self.chunk_size.map(smaller_chunk_size))?;
        match response.status() {
            // ECR answers a chunk with 201, where the protocol says 202.
            code if code.is_success() => {
                self.record_accepted(&response, offset + length, status)?;
                Ok(status)
            }
            StatusCode::PAYLOAD_TOO_LARGE
                if length > MIN_CHUNK_SIZE && self.chunk_size.is_some() =>
            {
                self.chunk_size = Some(smaller_chunk_size(length));
                Ok(Status::InProgress)
            }
            StatusCode::PAYLOAD_TOO_LARGE => {
                let size = self.blob.size;
                Err(too_large_error(format!("the registry does not take a blob of {size} bytes"))
                    .into())
            }
            // The upload has expired.
            StatusCode::NOT_FOUND => Err(AttemptError::transient(
                ErrorResponse::from_response(response).into_diagnostic(),
            )),
            _ if method == Method::PATCH => {
                self.chunk_size = None;
                Ok(Status::InProgress)
            }
            _ => Err(ErrorResponse::from_response(response).into()),
        }
    }

    /// Returns the location and offset at which the upload continues, or `None` if it must start
    /// again. Asking the registry also renews an expired token before a chunk is wasted on it.
    fn resume(&mut self) -> Result<Option<(Url, u64)>, AttemptError> {
        let confirmed_offset = self.confirmed_offset.take();
        let (Some(url), Some(_)) = (&self.location, self.chunk_size) else { return Ok(None) };
        let response = self.session.send(url, |client, url| Ok(client.get(url)))?;
        // Not every registry says how much it has.
        if let Some(offset) = confirmed_offset.or(received_bytes(&response, self.blob.size)) {
            return Ok(Some((location(&response).unwrap_or_else(|| url.clone()), offset)));
        }
        // docker-registry 2 drops an upload whose last chunk was cut.
        let warning = format!(
            "the registry has dropped a part of {}; sending it again",
            self.blob.digest.short()
        );
        self.repository.fetcher.observer.notify(Event::Warning(&warning));
        Ok(None)
    }

    /// Starts an upload, and returns its location.
    fn start(&self) -> Result<Url, AttemptError> {
        let url = self.session.endpoint.url("blobs/uploads/");
        let response = self
            .session
            .send(&url, |client, url| Ok(client.post(url).header(CONTENT_LENGTH, 0)))?;
        if !response.status().is_success() {
            return Err(ErrorResponse::from_response(response).into());
        }
        Ok(location(&response).context("the registry named no place for the upload")?)
    }

    fn send_range(
        &self,
        method: &Method,
        url: &Url,
        offset: u64,
        length: u64,
    ) -> Result<Response, AttemptError> {
        self.session.send(url, |client, url| {
            let mut file: File = fs_err::File::open(&self.blob.path)?.into();
            file.seek(SeekFrom::Start(offset))?;
            let mut request =
                client.request(method.clone(), url).timeout(upload_timeout(offset, length));
            if *method == Method::PATCH {
                request =
                    request.header(CONTENT_RANGE, format!("{offset}-{}", offset + length - 1));
            }
            Ok(request
                .header(CONTENT_TYPE, "application/octet-stream")
                .body(Body::sized(file.take(length), length)))
        })
    }

    /// Reports and remembers that the registry has accepted the blob up to `offset`.
    fn record_accepted(&mut self, response: &Response, offset: u64, status: Status) -> Result<()> {
        let fetcher = self.repository.fetcher;
        let bytes = offset.saturating_sub(self.progress);
        self.progress += bytes;
        fetcher.observer.notify(Event::TransferAdvanced { bytes });
        self.confirmed_offset = Some(offset);
        self.location = match status {
            Status::InProgress => location(response).or(self.location.take()),
            Status::Complete => None,
        };
        if self.blob.size > CHUNK_SIZE {
            fetcher.store.set_note(&self.note_key(), &self.location)?;
        }
        Ok(())
    }
}

/// Returns how long a request that sends `length` bytes at `offset` may take. The offset counts
/// because the last request waits while the registry hashes the whole blob.
pub fn upload_timeout(offset: u64, length: u64) -> Duration {
    RESPONSE_TIMEOUT + Duration::from_secs((length + offset / 200) / MIN_BYTES_PER_SECOND)
}

pub fn too_large_error(message: String) -> Diagnostic {
    Diagnostic::failure(message).hint(
        "raise the registry's limit; a SIF can also go as an OCI image, whose blobs hold about 2 GiB",
    )
}

fn smaller_chunk_size(size: u64) -> u64 {
    (size / 4).max(MIN_CHUNK_SIZE)
}

/// Reads how many bytes the registry has from its response about an upload's status.
fn received_bytes(response: &Response, blob_size: u64) -> Option<u64> {
    let (_, last_byte) = http::header(response, RANGE)?.rsplit_once('-')?;
    let last_byte: u64 = last_byte.parse().ok()?;
    // `0-0` is also how registries write that nothing has arrived.
    let is_valid = response.status().is_success() && (1..blob_size).contains(&last_byte);
    is_valid.then(|| last_byte + 1)
}

fn location(response: &Response) -> Option<Url> {
    response.url().join(http::header(response, LOCATION)?).ok()
}
