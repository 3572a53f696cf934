//! Where an upload continues, and what a registry's responses say about that.

use reqwest::StatusCode;
use reqwest::blocking::Response;
use reqwest::header::{LOCATION, RANGE};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::net::fetch::http;

/// The store keeps this, in case the run is killed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Position {
    pub location: Url,
    pub offset: u64,
    pub min_chunk_size: u64,
    pub max_chunk_size: Option<u64>,
}

/// How well the position is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    Confirmed,
    /// A request has failed, and the registry may have any part of it.
    Unknown,
    /// The registry cannot say what it has, so the upload goes on after the last accepted chunk.
    Assumed,
}

impl Position {
    /// Reads the response that starts an upload.
    pub fn at_start(response: &Response) -> Option<Self> {
        let min_chunk_size = http::header(response, "oci-chunk-min-length");
        Some(Self {
            location: location(response)?,
            offset: 0,
            min_chunk_size: min_chunk_size.and_then(|size| size.parse().ok()).unwrap_or(0),
            max_chunk_size: None,
        })
    }

    /// Moves to `offset`, and to the location that `response` names, if it names one.
    pub fn advance(&mut self, offset: u64, response: &Response) {
        self.offset = offset;
        if let Some(location) = location(response) {
            self.location = location;
        }
    }

    /// Takes in the registry's response about the upload's status. Returns `None` if the upload is gone.
    pub fn check(&mut self, response: &Response, blob_size: u64) -> Option<Certainty> {
        match received_bytes(response, blob_size) {
            Some(offset) if offset >= self.offset => {
                self.advance(offset, response);
                Some(Certainty::Confirmed)
            }
            // ECR's count can stay at the end of the first chunk.
            Some(_) => Some(Certainty::Assumed),
            None => {
                // GHCR redirects the question to a web page.
                let is_gone =
                    response.status() == StatusCode::NOT_FOUND && *response.url() == self.location;
                let has_no_count = !is_gone && !response.headers().contains_key(RANGE);
                (self.offset > 0 && has_no_count).then_some(Certainty::Assumed)
            }
        }
    }
}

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
