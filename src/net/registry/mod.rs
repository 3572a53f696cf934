//! Pulls from and pushes to one repository of an OCI registry.
//!
//! oci-client looks for blobs, mounts them, sends small blobs, and puts manifests. Its other calls cannot
//! keep what `tests/cli/registry_faults` asks of them, so those requests are made here. The async runtime
//! never leaves this folder.

mod auth;
mod blocking_client;
mod challenge;
mod credentials;
mod download;
mod endpoint;
mod error_response;
mod lists;
mod login;
mod mount;
mod put_manifest;
mod referrers;
mod referrers_tag;
mod requests;
mod upload;

use std::io::Read;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use reqwest::StatusCode;
use reqwest::header::ACCEPT;

pub use upload::Upload;

use crate::base::digest::Digest;
use crate::base::event::Event;
use crate::base::parallel::{lock, try_for_each_index};
use crate::format::oci::{Blob, BlobRef, MAX_JSON_SIZE, Name, check_json_size, media_type};
use crate::net::fetch::http;
use crate::net::fetch::{Download, Fetcher, Origin};
use crate::net::retry::{AttemptError, retry};
use auth::Session;
use download::RemoteBlob;
use endpoint::Endpoint;
use error_response::ErrorResponse;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only reads, and so goes through the registry's entry in `[mirrors]` if it has one.
    Pull,
    Push,
}

pub struct Repository<'a> {
    fetcher: &'a Fetcher<'a>,
    pub name: Name,
    access: Access,
    /// It is opened on first use, so that what is cached costs no request and no thread.
    session: Mutex<Option<Arc<Session>>>,
}

impl<'a> Repository<'a> {
    pub fn new(fetcher: &'a Fetcher<'a>, name: &Name, access: Access) -> Self {
        Self { fetcher, name: name.clone(), access, session: Mutex::default() }
    }

    fn session(&self) -> Result<Arc<Session>> {
        let mut slot = lock(&self.session);
        if let Some(session) = &*slot {
            return Ok(session.clone());
        }
        ensure!(!self.fetcher.is_offline(), http::offline_error());
        let endpoint = Endpoint::new(self.fetcher, &self.name, self.access)?;
        Ok(slot.insert(Arc::new(Session::open(endpoint, self.access)?)).clone())
    }

    /// Returns the exact bytes of the manifest or index with this tag or digest, if there is one.
    pub fn manifest(&self, reference: &str) -> Result<Option<Vec<u8>>> {
        let json = self.get_json(&format!("manifests/{reference}"))?;
        if let (Some(json), Ok(digest)) = (&json, reference.parse()) {
            ensure!(
                Digest::from_content(json) == digest,
                "the registry's manifest {reference} does not match its digest"
            );
        }
        Ok(json)
    }

    /// Returns `None` for a 404. This does not use oci-client, which would read any size into memory.
    fn get_json(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let session = self.session()?;
        let url = session.endpoint.url(path);
        self.retry(|| {
            let response = session.send(&url, |client, url| {
                Ok(client.get(url).header(ACCEPT, media_type::accepted_manifests()))
            })?;
            match response.status() {
                StatusCode::NOT_FOUND => Ok(None),
                status if status.is_success() => Ok(Some(read_json(response)?)),
                _ => Err(ErrorResponse::from_response(response).into()),
            }
        })
    }

    /// Reads a config, or another blob that is small enough to hold in memory.
    pub fn read_blob(&self, digest: Digest) -> Result<Vec<u8>> {
        let blob = self.get_json(&format!("blobs/{digest}"))?;
        let Some(blob) = blob else { bail!("the registry lacks the blob {digest}") };
        ensure!(
            Digest::from_content(&blob) == digest,
            "the registry's blob {digest} does not match its digest"
        );
        Ok(blob)
    }

    /// Brings a blob into the store.
    pub fn fetch(&self, blob: &BlobRef) -> Result<()> {
        self.remember_blobs([(blob.digest, blob.size)])?;
        if self.is_stored(blob) { Ok(()) } else { self.fetcher.fetch_all(&[self.download(blob)?]) }
    }

    /// Brings an image's blobs into the store, and indexes them so that their files can be read.
    pub fn fetch_and_index(&self, blobs: &[Blob]) -> Result<()> {
        self.remember_blobs(
            blobs.iter().map(|blob| (blob.descriptor.digest, blob.descriptor.size)),
        )?;
        if blobs.iter().all(|blob| self.is_stored(&blob.descriptor)) {
            return try_for_each_index(blobs.len(), rayon::current_num_threads(), |index| {
                self.fetcher.store.open_blob(&blobs[index]).map(drop)
            });
        }
        let downloads: Vec<_> =
            blobs.iter().map(|blob| self.download(&blob.descriptor)).collect::<Result<_>>()?;
        self.fetcher.fetch_and_index(&downloads, blobs)
    }

    fn is_stored(&self, blob: &BlobRef) -> bool {
        self.fetcher.store.has_blob(blob.digest, blob.size)
    }

    /// Describes the download of a blob. This connects to the registry, if nothing has yet.
    fn download(&self, &BlobRef { digest, size, .. }: &BlobRef) -> Result<Download> {
        let session = self.session()?;
        let url = session.endpoint.url(&format!("blobs/{digest}"));
        Ok(Download {
            name: format!("{}@{digest}", self.label()),
            digest,
            size,
            origin: Origin::Registry(url.clone(), Box::new(RemoteBlob { session, url })),
        })
    }

    /// Repeats a request that fails, and tells the user when the registry asks for a wait.
    fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, AttemptError>) -> Result<T> {
        let label = self.label();
        retry(&label, || {
            attempt().inspect_err(|error| {
                if let AttemptError::Transient { error, retry_after: Some(wait) } = error
                    && !wait.is_zero()
                {
                    let note = format!("Waiting for {label}: {error}");
                    self.fetcher.observer.notify(Event::Note(&note));
                }
            })
        })
    }

    /// Names the repository in messages.
    fn label(&self) -> String {
        format!("{}/{}", self.name.registry, self.name.repository)
    }
}

fn read_json(body: impl Read) -> Result<Vec<u8>, AttemptError> {
    let mut json = Vec::new();
    body.take(MAX_JSON_SIZE + 1).read_to_end(&mut json).map_err(http::body_error)?;
    check_json_size(json.len() as u64)?;
    Ok(json)
}
