//! What a registry says when it will not do something.

use std::io::Read;

use oci_client::errors::{OciEnvelope, OciErrorCode};
use reqwest::StatusCode;
use reqwest::blocking::Response;

use crate::base::diagnostic::Diagnostic;
use crate::net::retry::AttemptError;

const MAX_BODY_SIZE: u64 = 64 << 10;

pub struct ErrorResponse {
    pub status: StatusCode,
    messages: Vec<String>,
}

impl ErrorResponse {
    pub fn new(status: StatusCode, body: impl Read) -> Self {
        // This is more lenient than `OciEnvelope`, because some registries give no error code.
        let body: serde_json::Value =
            serde_json::from_reader(body.take(MAX_BODY_SIZE)).unwrap_or_default();
        let errors = body["errors"].as_array().map(Vec::as_slice).unwrap_or_default();
        let messages = errors.iter().filter_map(|error| error["message"].as_str());
        Self { status, messages: messages.map(String::from).collect() }
    }

    pub fn from_response(response: Response) -> Self {
        Self::new(response.status(), response)
    }

    pub fn from_envelope(status: StatusCode, envelope: OciEnvelope) -> Self {
        Self { status, messages: envelope.errors.into_iter().map(|error| error.message).collect() }
    }

    pub fn into_diagnostic(self) -> Diagnostic {
        let lines: Vec<_> =
            self.messages.iter().map(|message| message.replace(char::is_control, " ")).collect();
        let error = Diagnostic::failure(format!("the registry answered {}", self.status))
            .quote(&lines.join("\n"));
        match self.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => error
                .hint("check the repository's name, and log in with `docker login`, `podman login` or `apptainer registry login`"),
            _ => error,
        }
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
