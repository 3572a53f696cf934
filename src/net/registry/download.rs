//! Streams blobs from a registry. The caller checks each against its digest.
//!
//! This does not use oci-client, which inflates a blob that is served with `Content-Encoding: gzip`.

use std::sync::Arc;

use reqwest::StatusCode;
use reqwest::header::RANGE;
use url::Url;

use super::auth::Session;
use super::error_response::ErrorResponse;
use crate::net::fetch::{Body, RemoteFile, http};
use crate::net::retry::AttemptError;

/// A blob whose download can be resumed.
pub struct RemoteBlob {
    pub session: Arc<Session>,
    pub url: Url,
}

impl RemoteFile for RemoteBlob {
    fn open(&self, offset: u64) -> Result<Body<'_>, AttemptError> {
        let response = self.session.send(&self.url, |client, url| {
            let request = client.get(url);
            Ok(if offset > 0 { request.header(RANGE, format!("bytes={offset}-")) } else { request })
        })?;
        match response.status() {
            StatusCode::OK => Ok(Body { offset: 0, reader: Box::new(response) }),
            StatusCode::PARTIAL_CONTENT if http::starts_at(&response, offset) => {
                Ok(Body { offset, reader: Box::new(response) })
            }
            // The registry has sent another range, or may have refused this one.
            StatusCode::PARTIAL_CONTENT
            | StatusCode::RANGE_NOT_SATISFIABLE
            | StatusCode::BAD_REQUEST
                if offset > 0 =>
            {
                self.open(0)
            }
            _ => Err(ErrorResponse::from_response(response).into()),
        }
    }
}
