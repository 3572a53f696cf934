//! What a registry says when it will not do something.

use std::fmt;
use std::io::Read;

use oci_client::errors::{OciEnvelope, OciErrorCode};
use reqwest::StatusCode;
use reqwest::blocking::Response;

use super::credentials;
use crate::base::diagnostic::Diagnostic;
use crate::net::error_body::{ErrorBody, reason};
use crate::net::retry::AttemptError;

pub struct ErrorResponse {
    pub status: StatusCode,
    /// One line for each error that the registry has listed.
    pub reasons: Vec<String>,
    /// Whether it refuses a manifest because it does not find a blob that the manifest names.
    pub misses_blob: bool,
}

impl ErrorResponse {
    pub fn new(status: StatusCode, body: impl Read) -> Self {
        let ErrorBody { codes, reasons } = ErrorBody::read(body);
        Self {
            status,
            reasons,
            misses_blob: codes.iter().any(|code| code.ends_with("BLOB_UNKNOWN")),
        }
    }

    pub fn from_response(response: Response) -> Self {
        Self::new(response.status(), response)
    }

    pub fn from_envelope(status: StatusCode, envelope: &OciEnvelope) -> Self {
        let reasons = envelope.errors.iter().map(|error| reason(&error.message, &error.detail));
        Self { status, reasons: reasons.collect(), misses_blob: false }
    }

    /// The protocol has no code for this. Harbor answers 412, ECR 400, GitLab 401 and Docker Hub
    /// 403, but all use one of two words.
    pub fn is_about_immutable_tag(&self) -> bool {
        let mut words = self.reasons.iter().flat_map(|reason| reason.split([' ', '.', ',', ':']));
        words.any(|word| matches!(word.to_lowercase().as_str(), "immutable" | "immutability"))
    }

    pub fn is_about_access(&self) -> bool {
        matches!(self.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
    }

    pub fn into_diagnostic(self) -> Diagnostic {
        let error = Diagnostic::failure(format!("the registry answered {}", self.status))
            .quote(&self.reasons.join("\n"));
        if self.is_about_immutable_tag() {
            return error.hint(
                "the tag is immutable, so push all variants at once to a new tag, or exempt this tag in the registry's settings",
            );
        }
        if !self.is_about_access() {
            return error;
        }
        let error = error.hint("check the repository's name, and log in with `docker login`, `podman login` or `apptainer registry login`");
        if credentials::from_variables().is_none() {
            return error;
        }
        error.hint("`APPTAINER_DOCKER_PASSWORD` goes only to the registry of the image on the command line")
    }
}

/// A warning has no room for a quote, so this gives the status and the reasons on one line.
impl fmt::Display for ErrorResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the registry answered {}", self.status)?;
        self.reasons.iter().try_for_each(|reason| write!(f, ": {reason}"))
    }
}

/// Returns the status that goes with a registry's error code, for the usual codes.
pub fn implied_status(envelope: &OciEnvelope) -> Option<StatusCode> {
    match envelope.errors.first()?.code {
        OciErrorCode::BlobUnknown
        | OciErrorCode::ManifestUnknown
        | OciErrorCode::NameUnknown
        | OciErrorCode::NotFound => Some(StatusCode::NOT_FOUND),
        OciErrorCode::Denied => Some(StatusCode::FORBIDDEN),
        OciErrorCode::Toomanyrequests => Some(StatusCode::TOO_MANY_REQUESTS),
        _ => None,
    }
}

impl From<ErrorResponse> for AttemptError {
    fn from(error_response: ErrorResponse) -> Self {
        error_response.into_diagnostic().into()
    }
}
