//! Sends the blobs that a registry does not have yet, several at a time.

mod chunk_size;
mod limits;
mod position;
mod resumable;

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::Repository;
use super::auth::Session;
use crate::base::digest::Digest;
use crate::base::event::{Direction, Event, with_transfers};
use crate::base::parallel::try_for_each_index;
use crate::format::oci::BlobRef;
use crate::net::stall;
use chunk_size::CHUNK_SIZE;
use limits::{too_large_error, upload_timeout};
use resumable::ResumableUpload;

const MAX_CONNECTIONS: usize = 4;
const BUFFER_SIZE: usize = 256 << 10;
/// The limits on a blob's size that registries publish.
const KNOWN_LIMITS: [(&str, u64); 1] = [("ghcr.io", 10_000_000_000)];

/// A blob to send, and the file that holds it.
pub struct Upload {
    pub digest: Digest,
    pub size: u64,
    pub path: PathBuf,
}

impl Upload {
    pub fn new(blob: &BlobRef, path: PathBuf) -> Self {
        Self { digest: blob.digest, size: blob.size, path }
    }
}

impl Repository<'_> {
    /// Sends those of `blobs` that the registry does not have, and returns their total size.
    pub fn upload(&self, blobs: &[Upload]) -> Result<u64> {
        let session = self.session()?;
        let mut missing: Vec<&Upload> = Vec::new();
        for blob in blobs {
            let is_duplicate = missing.iter().any(|other| other.digest == blob.digest);
            if !is_duplicate && !self.has_blob(blob.digest)? {
                missing.push(blob);
            }
        }
        self.mount(&mut missing)?;
        missing.iter().try_for_each(|blob| self.check_size_limit(blob))?;
        missing.sort_by_key(|blob| Reverse(blob.size));
        let bytes = missing.iter().map(|blob| blob.size).sum();
        with_transfers(self.fetcher.observer, Direction::Upload, missing.len(), bytes, || {
            try_for_each_index(missing.len(), MAX_CONNECTIONS, |index| {
                let blob = missing[index];
                self.fetcher.store.ensure_hashed(&blob.path, blob.digest)?;
                self.upload_one(&session, blob)
                    .with_context(|| format!("cannot send the blob {}", blob.digest))
            })
        })?;
        self.remember_blobs(blobs.iter().map(|blob| (blob.digest, blob.size)))?;
        Ok(bytes)
    }

    /// Sends a small blob, by way of the store.
    pub fn upload_bytes(&self, bytes: &[u8]) -> Result<u64> {
        let digest = self.fetcher.store.add_bytes(bytes)?;
        let size = bytes.len() as u64;
        self.upload(&[Upload { digest, size, path: self.fetcher.store.blob_path(digest) }])
    }

    /// oci-client sends a blob that fits in one chunk. It can neither resume an upload nor make its
    /// requests smaller, so a larger blob, or one that it fails at, takes a resumable upload.
    fn upload_one(&self, session: &Session, blob: &Upload) -> Result<()> {
        if blob.size <= CHUNK_SIZE
            && (try_in_one_request(session, blob) || self.has_blob(blob.digest)?)
        {
            self.fetcher.observer.notify(Event::TransferAdvanced { bytes: blob.size });
            return Ok(());
        }
        ResumableUpload::new(self, session, blob).run()
    }

    pub(super) fn has_blob(&self, digest: Digest) -> Result<bool> {
        let session = self.session()?;
        let digest = digest.to_string();
        let path = format!("blobs/{digest}");
        self.retry(|| {
            let reply = session.call(&path, stall::timeout()?, async |client, repository| {
                client.blob_exists(repository, &digest).await
            })?;
            // If the refusal matters, the upload meets it too, and with an explanation.
            Ok(reply.unwrap_or(false))
        })
    }

    fn check_size_limit(&self, blob: &Upload) -> Result<()> {
        let registry = &self.name.registry;
        let settings = self.fetcher.config.registries.get(registry);
        let configured = settings.and_then(|settings| settings.max_blob_size);
        let known = KNOWN_LIMITS.iter().find(|(host, _)| host == registry).map(|(_, limit)| *limit);
        let limit = configured.or(known).unwrap_or(u64::MAX);
        ensure!(
            blob.size <= limit,
            too_large_error(format!(
                "a blob has {} bytes, and `{registry}` takes {limit}",
                blob.size
            ))
        );
        Ok(())
    }
}

/// Streams a blob through oci-client, and returns whether that succeeded.
fn try_in_one_request(session: &Session, blob: &Upload) -> bool {
    let digest = blob.digest.to_string();
    let timeout = upload_timeout(0, blob.size);
    let reply = session.call(&format!("blobs/{digest}"), timeout, async |client, repository| {
        let file = tokio::fs::File::open(&blob.path).await?.take(blob.size);
        let stream = ReaderStream::with_capacity(file, BUFFER_SIZE).err_into();
        client.push_blob_stream(repository, stream, &digest, Some(blob.size)).await
    });
    matches!(reply, Ok(Ok(_)))
}
