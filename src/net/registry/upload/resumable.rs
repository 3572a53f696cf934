//! Sends one blob in chunks, so that an upload resumes after a lost connection or a killed run.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use reqwest::blocking::{Body, Response};
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE};
use reqwest::{Method, StatusCode};
use serde::Serialize;
use url::Url;

use super::Upload;
use super::chunk_size::{CHUNK_SIZE, ChunkSize};
use super::limits::{too_large_error, upload_timeout};
use super::position::{Certainty, Position};
use crate::base::event::Event;
use crate::net::registry::Repository;
use crate::net::registry::auth::Session;
use crate::net::registry::error_response::ErrorResponse;
use crate::net::retry::{AttemptError, Backoff};

pub struct ResumableUpload<'a> {
    repository: &'a Repository<'a>,
    session: &'a Session,
    blob: &'a Upload,
    /// It is `None` until the upload has started.
    position: Option<Position>,
    certainty: Certainty,
    /// It is `None` once the registry has refused chunks.
    chunk_size: Option<ChunkSize>,
    /// The furthest offset that any attempt has reached.
    progress: u64,
    /// How many bytes the observer has been told of.
    reported: u64,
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
            position: None,
            certainty: Certainty::Unknown,
            chunk_size: Some(ChunkSize::new(session.max_chunk_size.load(Relaxed))),
            progress: 0,
            reported: 0,
        }
    }

    pub fn run(mut self) -> Result<()> {
        if self.blob.size > CHUNK_SIZE {
            let noted: Option<Position> = self.repository.fetcher.store.note(&self.note_key());
            self.position = noted.filter(|position| position.offset <= self.blob.size);
        }
        if let Some(Position { max_chunk_size: Some(max), .. }) = self.position {
            self.chunk_size = Some(ChunkSize::new(max));
        }
        let mut backoff = Backoff::default();
        loop {
            match self.send_next() {
                Ok(Status::Complete) => break,
                Ok(Status::InProgress) => {}
                Err(error) => {
                    backoff.wait(error, &self.repository.label(), self.progress)?;
                    // The blob may have arrived, and only the response been lost.
                    if self.repository.has_blob(self.blob.digest)? {
                        break;
                    }
                }
            }
        }
        self.report(self.blob.size);
        self.set_position(None)
    }

    fn note_key(&self) -> impl Serialize + use<> {
        ("upload", self.session.endpoint.url(""), self.blob.digest)
    }

    /// Sends the next chunk, or the request that completes the upload.
    fn send_next(&mut self) -> Result<Status, AttemptError> {
        let position = match self.resume()? {
            Some(position) => position,
            None => self.start()?,
        };
        self.position = Some(position.clone());
        let certainty = std::mem::replace(&mut self.certainty, Certainty::Unknown);
        let chunk_size = self.chunk_size.as_mut().map(|size| {
            size.set_min(position.min_chunk_size);
            size.get()
        });
        let Position { location: mut url, offset, .. } = position.clone();
        let remaining = self.blob.size - offset;
        let (method, length) = match chunk_size {
            Some(chunk_size) if remaining > chunk_size || (offset > 0 && remaining > 0) => {
                (Method::PATCH, remaining.min(chunk_size))
            }
            _ => {
                url.query_pairs_mut().append_pair("digest", &self.blob.digest.to_string());
                (Method::PUT, remaining)
            }
        };
        let response = self
            .send_range(&method, &url, offset, length)
            .inspect_err(|_| self.chunk_size.iter_mut().for_each(ChunkSize::record_failure))?;
        // ECR answers a chunk with 201, where the protocol says 202.
        if !response.status().is_success() {
            self.handle_refusal(response, &method, length, certainty)?;
        } else if method == Method::PUT {
            return Ok(Status::Complete);
        } else {
            self.record_accepted(&response, position, length)?;
        }
        Ok(Status::InProgress)
    }

    /// Finds another way to go on, or fails.
    fn handle_refusal(
        &mut self,
        response: Response,
        method: &Method,
        length: u64,
        certainty: Certainty,
    ) -> Result<(), AttemptError> {
        let refusal = ErrorResponse::from_response(response);
        // The upload has expired, or the registry has more of it than was assumed.
        if refusal.status == StatusCode::NOT_FOUND || certainty == Certainty::Assumed {
            self.start_again()?;
            return Err(AttemptError::transient(refusal.into_diagnostic()));
        }
        // GHCR answers 416 to a chunk of more than 4 MiB.
        let may_be_too_large = matches!(
            refusal.status,
            StatusCode::PAYLOAD_TOO_LARGE | StatusCode::RANGE_NOT_SATISFIABLE
        );
        if may_be_too_large && self.chunk_size.as_mut().is_some_and(|size| size.lower_limit(length))
        {
            self.position.take_if(|position| position.offset == 0);
            return Ok(());
        }
        if refusal.status == StatusCode::PAYLOAD_TOO_LARGE {
            let message = format!("the registry does not take a blob of {} bytes", self.blob.size);
            return Err(too_large_error(message).quote(&refusal.reasons.join("\n")).into());
        }
        if *method == Method::PUT {
            // The next run must not go on with an upload that the registry will not complete.
            self.set_position(None)?;
            return Err(refusal.into());
        }
        self.chunk_size = None;
        Ok(self.set_position(None)?)
    }

    /// Returns where the upload continues, or `None` if it must start.
    fn resume(&mut self) -> Result<Option<Position>, AttemptError> {
        let Some(mut position) = self.position.clone().filter(|_| self.chunk_size.is_some()) else {
            return Ok(None);
        };
        if self.certainty == Certainty::Confirmed {
            // This renews an expired token before a chunk is wasted on it.
            self.session.head(&format!("blobs/{}", self.blob.digest))?;
            return Ok(Some(position));
        }
        let response = self.session.send(&position.location, |client, url| Ok(client.get(url)))?;
        if let Some(certainty) = position.check(&response, self.blob.size) {
            self.certainty = certainty;
            return Ok(Some(position));
        }
        // docker-registry 2 drops an upload whose last chunk was cut.
        self.start_again()?;
        Ok(None)
    }

    fn start_again(&mut self) -> Result<()> {
        let warning = format!(
            "the registry has dropped a part of {}; sending it again",
            self.blob.digest.short()
        );
        self.repository.fetcher.observer.notify(Event::Warning(&warning));
        self.set_position(None)
    }

    fn start(&mut self) -> Result<Position, AttemptError> {
        let url = self.session.endpoint.url("blobs/uploads/");
        let response = self
            .session
            .send(&url, |client, url| Ok(client.post(url).header(CONTENT_LENGTH, 0)))?;
        if !response.status().is_success() {
            return Err(ErrorResponse::from_response(response).into());
        }
        self.certainty = Certainty::Confirmed;
        Ok(Position::at_start(&response).context("the registry named no place for the upload")?)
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

    /// Reports and remembers that the registry has accepted `length` bytes at `position`.
    fn record_accepted(
        &mut self,
        response: &Response,
        mut position: Position,
        length: u64,
    ) -> Result<()> {
        position.advance(position.offset + length, response);
        self.certainty = Certainty::Confirmed;
        self.progress = self.progress.max(position.offset);
        self.report(position.offset);
        if let Some(size) = &mut self.chunk_size {
            size.record_success(length);
            position.max_chunk_size = size.limit();
            if let Some(limit) = size.limit() {
                self.session.max_chunk_size.store(limit, Relaxed);
            }
        }
        self.set_position(Some(position))
    }

    fn report(&mut self, offset: u64) {
        let bytes = offset.saturating_sub(self.reported);
        self.reported += bytes;
        self.repository.fetcher.observer.notify(Event::TransferAdvanced { bytes });
    }

    fn set_position(&mut self, position: Option<Position>) -> Result<()> {
        self.position = position;
        if self.blob.size > CHUNK_SIZE {
            self.repository.fetcher.store.set_note(&self.note_key(), &self.position)?;
        }
        Ok(())
    }
}
