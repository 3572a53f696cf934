//! Streams blobs from a registry. The caller checks each against its digest.

use std::io::{self, Read};
use std::sync::Arc;

use oci_client::client::{BlobResponse, SizedStream};
use oci_client::errors::DigestError;
use reqwest::StatusCode;
use tokio::io::AsyncReadExt;
use tokio_util::bytes::Bytes;
use tokio_util::io::StreamReader;

use super::blocking_client::BlockingClient;
use super::requests::Reply;
use super::session::Session;
use crate::base::digest::Digest;
use crate::net::fetch::http::READ_TIMEOUT;
use crate::net::fetch::{Body, RemoteFile};
use crate::net::retry::AttemptError;

/// A blob whose download can be resumed.
pub struct RemoteBlob {
    pub session: Arc<Session>,
    pub digest: Digest,
    pub size: u64,
}

impl RemoteFile for RemoteBlob {
    /// Asks for a range even at offset 0. oci-client does not hash a range, and hashing each blob
    /// twice would slow a pull down.
    fn open(&self, offset: u64) -> Result<Body<'_>, AttemptError> {
        let session = &self.session;
        let digest = self.digest.to_string();
        let reply = session.call(
            &format!("blobs/{digest}"),
            READ_TIMEOUT,
            async |client, repository| {
                client.pull_blob_stream_partial(repository, digest.as_str(), offset, None).await
            },
        )?;
        let (offset, reader) = match reply {
            Ok(BlobResponse::Full(stream)) => (0, BlobReader::new(&session.oci, stream)),
            Ok(BlobResponse::Partial(stream))
                if stream.content_length.is_none_or(|length| length == self.size - offset) =>
            {
                (offset, BlobReader::new(&session.oci, stream))
            }
            // The registry has sent another range, or may have refused this one.
            Ok(BlobResponse::Partial(_)) => (0, session.open_blob(self.digest)??),
            Err(refusal) => match refusal.status {
                StatusCode::RANGE_NOT_SATISFIABLE | StatusCode::BAD_REQUEST => {
                    (0, session.open_blob(self.digest)??)
                }
                _ => return Err(refusal.into()),
            },
        };
        Ok(Body { offset, reader: Box::new(reader) })
    }
}

impl Session {
    /// Opens a blob at its start.
    pub fn open_blob(&self, digest: Digest) -> Result<Reply<BlobReader<'_>>, AttemptError> {
        let digest = digest.to_string();
        let reply =
            self.call(&format!("blobs/{digest}"), READ_TIMEOUT, async |client, repository| {
                client.pull_blob_stream(repository, digest.as_str()).await
            })?;
        Ok(reply.map(|stream| BlobReader::new(&self.oci, stream)))
    }
}

pub struct BlobReader<'a> {
    client: &'a BlockingClient,
    reader: StreamReader<SizedStream, Bytes>,
}

impl<'a> BlobReader<'a> {
    fn new(client: &'a BlockingClient, stream: SizedStream) -> Self {
        Self { client, reader: StreamReader::new(stream) }
    }
}

impl Read for BlobReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.client.block_on(READ_TIMEOUT, self.reader.read(buffer))?;
        // oci-client reports a wrong digest in place of the end. That must not be retried as if the
        // connection had broken, and the caller's own check explains it better.
        result.or_else(|error| error.downcast::<DigestError>().map(|_| 0))
    }
}
