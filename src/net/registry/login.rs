//! The password or the token that a registry currently gets with each request.

use std::time::Instant;

use oci_client::token_cache::RegistryTokenType;
use reqwest::blocking::RequestBuilder;

#[derive(Clone)]
pub struct Login {
    pub token: RegistryTokenType,
    pub time: Instant,
}

impl Login {
    pub fn authorize(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.token {
            RegistryTokenType::Basic(user, password) => request.basic_auth(user, Some(password)),
            RegistryTokenType::Bearer(token) => request.bearer_auth(token.token()),
        }
    }
}
