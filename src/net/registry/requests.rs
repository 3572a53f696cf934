//! Makes one authenticated request to a registry, through oci-client or directly.
//!
//! Both ways log in again once after a 401, and report a busy server as a transient error.

use std::io;
use std::time::Duration;

use anyhow::Result;
use oci_client::errors::OciDistributionError;
use oci_client::{Client, Reference};
use reqwest::StatusCode;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::CONTENT_LENGTH;
use url::Url;

use super::Access;
use super::auth::Session;
use super::error_response::{ErrorResponse, implied_status};
use crate::net::busy::Busy;
use crate::net::fetch::http;
use crate::net::retry::AttemptError;

/// The registry's answer to a request that there is no point in repeating.
pub type Reply<T> = Result<T, ErrorResponse>;

impl Session {
    /// Calls oci-client with the repository's reference. `path` is what the call is about, such as
    /// `blobs/DIGEST`: oci-client hides the headers of a failed response, so they are read there.
    pub fn call<T>(
        &self,
        path: &str,
        timeout: Duration,
        mut operation: impl AsyncFnMut(&Client, &Reference) -> Result<T, OciDistributionError>,
    ) -> Result<Reply<T>, AttemptError> {
        let oci = self.oci()?;
        let mut is_retry = false;
        loop {
            let login = self.login()?;
            let client = oci.client(&self.endpoint, login.as_ref())?;
            let future = operation(&client, &oci.repository);
            let error_response = match oci.block_on(timeout, future) {
                Ok(Ok(value)) => return Ok(Ok(value)),
                Ok(Err(error)) => self.response_from_error(error, path)?,
                Err(timed_out) => return Err(AttemptError::transient(timed_out)),
            };
            match error_response.status {
                _ if error_response.is_about_immutable_tag() => return Ok(Err(error_response)),
                StatusCode::UNAUTHORIZED if is_retry => return Err(error_response.into()),
                StatusCode::UNAUTHORIZED => {
                    self.handle_unauthorized(&self.provoke_challenge(path)?, login.as_ref());
                    is_retry = true;
                }
                status if http::is_transient(status) => {
                    // Only another request shows how long to wait, and which limit was met.
                    self.head(path)?;
                    let reasons = error_response.reasons;
                    return Err(Busy { status, reasons, retry_after: None, limit: None }.into());
                }
                _ => return Ok(Err(error_response)),
            }
        }
    }

    /// Sends a request that oci-client has no call for. Only the registry itself gets credentials.
    pub fn send(
        &self,
        url: &Url,
        request: impl Fn(&reqwest::blocking::Client, Url) -> Result<RequestBuilder>,
    ) -> Result<Response, AttemptError> {
        if !self.is_registry(url) {
            return http::send(request(&self.http, url.clone())?);
        }
        let mut is_retry = false;
        loop {
            let login = self.login()?;
            let mut builder = request(&self.http, url.clone())?;
            if let Some(login) = &login {
                builder = login.authorize(builder);
            }
            let response = http::send(builder)?;
            if response.status() != StatusCode::UNAUTHORIZED
                || is_retry
                || !self.is_registry(response.url())
            {
                return Ok(response);
            }
            self.handle_unauthorized(&response, login.as_ref());
            is_retry = true;
        }
    }

    /// Sends an anonymous request that needs this session's access. Some registries challenge only
    /// writes, or only some repositories.
    fn provoke_challenge(&self, path: &str) -> Result<Response, AttemptError> {
        http::send(match self.access {
            Access::Pull => self.http.head(self.endpoint.url(path)),
            Access::Push => {
                self.http.post(self.endpoint.url("blobs/uploads/")).header(CONTENT_LENGTH, 0)
            }
        })
    }

    /// Extracts the registry's answer from an error, without the URL, which may be a signed one.
    fn response_from_error(
        &self,
        error: OciDistributionError,
        path: &str,
    ) -> Result<ErrorResponse, AttemptError> {
        match error {
            // oci-client drops the status of a failed read if it can parse the body.
            OciDistributionError::RegistryError { envelope, .. } => {
                let status = match implied_status(&envelope) {
                    Some(status) => status,
                    None => match self.head(path)?.status() {
                        status if status.is_client_error() => status,
                        _ => StatusCode::BAD_REQUEST,
                    },
                };
                Ok(ErrorResponse::from_envelope(status, &envelope))
            }
            OciDistributionError::ServerError { code, message, .. } => {
                Ok(ErrorResponse::new(StatusCode::from_u16(code)?, message.as_bytes()))
            }
            OciDistributionError::UnauthorizedError { .. } => {
                Ok(ErrorResponse::new(StatusCode::UNAUTHORIZED, io::empty()))
            }
            OciDistributionError::RequestError(error) => match error.status() {
                Some(status) => Ok(ErrorResponse::new(status, io::empty())),
                None => Err(http::connection_error(error)),
            },
            error => Err(error.into()),
        }
    }

    pub fn head(&self, path: &str) -> Result<Response, AttemptError> {
        self.send(&self.endpoint.url(path), |client, url| Ok(client.head(url)))
    }
}
