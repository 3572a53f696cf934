//! Answers a registry's challenge, with a password or with a token that is renewed in time.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context as _, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::blocking::{Client, Response};
use reqwest::header::{HeaderValue, WWW_AUTHENTICATE};
use serde::Deserialize;
use url::Url;

use super::connection::Access;
use super::credentials::{self, Credentials};
use super::refusal;
use crate::base::parallel::lock;
use crate::net::fetch::http::is_loopback;
use crate::net::fetch::http::{self, AttemptError};

/// What the protocol says of a token that states no lifetime.
const DEFAULT_LIFETIME: u32 = 60;

pub struct Authenticator {
    host: String,
    repository: String,
    access: Access,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    challenge: Option<Challenge>,
    /// Looked up when they are first asked for, since a helper may prompt.
    credentials: Option<Credentials>,
    authorization: Option<HeaderValue>,
    renew_at: Option<Instant>,
}

#[derive(Clone)]
enum Challenge {
    Basic,
    Bearer(BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u32>,
}

impl Authenticator {
    /// `address` may hold credentials, if it is a mirror's.
    pub fn new(host: &str, repository: &str, access: Access, address: &Url) -> Self {
        let decode =
            |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let credentials = address
            .password()
            .map(|it| Credentials::Password(decode(address.username()), decode(it)));
        let state = State { credentials, ..State::default() }.into();
        Self { host: host.into(), repository: repository.into(), access, state }
    }

    /// Notes how the registry wants to be asked. `refused` is dropped, unless it has been renewed since.
    pub fn take_challenge(&self, response: &Response, refused: Option<&HeaderValue>) {
        let headers =
            response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|it| it.to_str().ok());
        let challenge = headers
            .flat_map(|it| http_auth::parse_challenges(it).unwrap_or_default())
            .find_map(|it| {
                let parameters = it
                    .params
                    .iter()
                    .map(|(name, value)| (name.to_lowercase(), value.to_unescaped()));
                match it.scheme.to_lowercase().as_str() {
                    "bearer" => Some(Challenge::Bearer(parameters.collect())),
                    "basic" => Some(Challenge::Basic),
                    _ => None,
                }
            });
        let mut state = lock(&self.state);
        state.challenge = challenge.or(state.challenge.take());
        if state.authorization.as_ref() == refused {
            state.authorization = None;
        }
    }

    pub fn authorization(
        &self,
        client: &Client,
        registry: &Url,
    ) -> Result<Option<HeaderValue>, AttemptError> {
        let mut state = lock(&self.state);
        let is_valid =
            state.authorization.is_some() && state.renew_at.is_none_or(|it| Instant::now() < it);
        let Some(challenge) = state.challenge.clone().filter(|_| !is_valid) else {
            return Ok(state.authorization.clone());
        };
        let known = state
            .credentials
            .take()
            .map_or_else(|| credentials::find(&self.host, &self.repository), Ok)?;
        let text = match (challenge, &*state.credentials.insert(known)) {
            (Challenge::Basic, Credentials::Password(user, password)) => {
                format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
            }
            (Challenge::Basic, _) => return Ok(None),
            (Challenge::Bearer(parameters), credentials) => {
                let asked_at = Instant::now();
                let grant = self.ask_for_token(client, registry, &parameters, credentials)?;
                // Early, so that it does not run out between here and the registry.
                let lifetime =
                    Duration::from_secs(grant.expires_in.unwrap_or(DEFAULT_LIFETIME).into());
                state.renew_at = Some(asked_at + lifetime / 2);
                format!(
                    "Bearer {}",
                    grant
                        .token
                        .or(grant.access_token)
                        .context("the token service gave no token")?
                )
            }
        };
        let mut value = HeaderValue::try_from(text)?;
        value.set_sensitive(true);
        Ok(Some(state.authorization.insert(value).clone()))
    }

    fn ask_for_token(
        &self,
        client: &Client,
        registry: &Url,
        parameters: &BTreeMap<String, String>,
        credentials: &Credentials,
    ) -> Result<Grant, AttemptError> {
        let realm: Url = parameters
            .get("realm")
            .and_then(|it| it.parse().ok())
            .context("the registry names no token service")?;
        if realm.scheme() != "https" && registry.scheme() == "https" && !is_loopback(registry) {
            return Err(anyhow!(
                "its token service is not on HTTPS, so credentials cannot be sent there"
            )
            .into());
        }
        let actions = if self.access == Access::Push { "pull,push" } else { "pull" };
        let scope = format!("repository:{}:{actions}", self.repository);
        let mut fields = vec![("scope", scope.as_str())];
        fields.extend(parameters.get("service").map(|service| ("service", service.as_str())));
        let request = match credentials {
            Credentials::Anonymous => client.get(realm).query(&fields),
            Credentials::Password(user, password) => {
                client.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            Credentials::RefreshToken(token) => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("client_id", "imgbuild"),
                    ("refresh_token", token),
                ]);
                client.post(realm).form(&fields)
            }
        };
        let response = http::send(request)?;
        if !response.status().is_success() {
            return Err(refusal(response).into());
        }
        // The parser's message could quote a token.
        serde_json::from_reader(response.take(1 << 20))
            .map_err(|_| anyhow!("the token service's answer is damaged").into())
    }
}
