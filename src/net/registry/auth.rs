//! Logs in to a registry that asks for it, and renews the token in time.
//!
//! Credentials are looked up only when a registry asks for them, and a rejected token is replaced.

use std::io::{Cursor, Read};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use oci_client::token_cache::{RegistryToken, RegistryTokenType};
use reqwest::blocking::{Body, Client, Response};
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use url::{Url, form_urlencoded};

use super::Access;
use super::blocking_client::BlockingClient;
use super::challenge::{Challenge, check_realm};
use super::credentials::{self, Credentials};
use super::endpoint::Endpoint;
use super::error_response::ErrorResponse;
use super::login::Login;
use crate::base::parallel::lock;
use crate::net::fetch::http;
use crate::net::retry::AttemptError;

/// Half of the shortest lifetime that the protocol allows a token.
const RENEW_AFTER: Duration = Duration::from_secs(30);
const MAX_TOKEN_RESPONSE_SIZE: u64 = 1 << 20;

/// Holds the clients for one repository, and keeps them logged in.
pub struct Session {
    pub endpoint: Endpoint,
    pub access: Access,
    /// This is set up on first use, since a pull needs none.
    oci: Mutex<Option<Arc<BlockingClient>>>,
    /// This client sends the requests that oci-client cannot.
    pub http: Client,
    /// The size of chunk that the registry took after it had refused a larger one.
    pub max_chunk_size: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    challenge: Option<Challenge>,
    /// They are looked up at the first challenge, since a credential helper may prompt.
    credentials: Option<Credentials>,
    login: Option<Login>,
}

impl Session {
    pub fn open(mut endpoint: Endpoint, access: Access) -> Result<Self> {
        let http = endpoint.http_client()?;
        let response = endpoint.ping(&http)?;
        let state = State {
            challenge: Challenge::from_response(&response, &endpoint.root),
            credentials: endpoint.mirror.as_ref().and_then(Credentials::from_url),
            login: None,
        };
        Ok(Self {
            endpoint,
            access,
            oci: Mutex::default(),
            http,
            max_chunk_size: u64::MAX.into(),
            state: Mutex::new(state),
        })
    }

    pub fn oci(&self) -> Result<Arc<BlockingClient>> {
        let mut slot = lock(&self.oci);
        if let Some(oci) = &*slot {
            return Ok(oci.clone());
        }
        Ok(slot.insert(Arc::new(BlockingClient::new(&self.endpoint)?)).clone())
    }

    /// Whether `url` belongs to the registry itself. No other server may get or ask for credentials.
    pub fn is_registry(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.root.origin()
    }

    /// Takes the challenge from a 401, and drops the `rejected` login unless another thread has
    /// replaced it already.
    pub fn handle_unauthorized(&self, response: &Response, rejected: Option<&Login>) {
        let mut state = lock(&self.state);
        if let Some(challenge) = Challenge::from_response(response, &self.endpoint.root) {
            state.challenge = Some(challenge);
        }
        state.login.take_if(|login| rejected.is_some_and(|rejected| rejected.time == login.time));
    }

    /// Logs in if that is due. Returns `None` if the registry is to be used anonymously.
    pub fn login(&self) -> Result<Option<Login>, AttemptError> {
        let state = &mut *lock(&self.state);
        if state.login.as_ref().is_none_or(|login| login.time.elapsed() >= RENEW_AFTER) {
            state.login = self.new_login(state, None)?;
        }
        Ok(state.login.clone())
    }

    /// Returns a login that may also read the repository `source`. No other request uses it, since a
    /// token service may refuse the wider scope.
    pub fn login_to_mount(&self, source: &str) -> Result<Option<Login>, AttemptError> {
        self.new_login(&mut lock(&self.state), Some(source))
    }

    fn new_login(
        &self,
        state: &mut State,
        source: Option<&str>,
    ) -> Result<Option<Login>, AttemptError> {
        let Some(challenge) = &state.challenge else { return Ok(None) };
        let credentials = match &mut state.credentials {
            Some(credentials) => credentials,
            unknown => unknown.insert(credentials::find(&self.endpoint)?),
        };
        let time = Instant::now();
        let token = match (challenge, &*credentials) {
            (Challenge::Basic, Credentials::Password(user, password)) => {
                RegistryTokenType::Basic(user.clone(), password.clone())
            }
            (Challenge::Basic, _) => return Ok(None),
            (Challenge::Bearer { realm, service }, credentials) => {
                let realm = realm.as_ref().context("the registry names no token service")?;
                check_realm(realm, &self.endpoint.root)?;
                let token = self.request_token(realm, service.as_deref(), credentials, source)?;
                // oci-client would panic on a token that does not fit in a header.
                HeaderValue::try_from(token.token())?;
                RegistryTokenType::Bearer(token)
            }
        };
        Ok(Some(Login { token, time }))
    }

    /// This does not use oci-client, which knows no refresh tokens, and sees no challenge
    /// but that of `/v2/`. Nor do its errors tell a busy token service from a wrong password.
    fn request_token(
        &self,
        realm: &Url,
        service: Option<&str>,
        credentials: &Credentials,
        source: Option<&str>,
    ) -> Result<RegistryToken, AttemptError> {
        let actions = if self.access == Access::Push { "pull,push" } else { "pull" };
        let mut scopes = vec![format!("repository:{}:{actions}", self.endpoint.repository)];
        scopes.extend(source.map(|source| format!("repository:{source}:pull")));
        // A query repeats the field, and OAuth's form has all scopes in one.
        if matches!(credentials, Credentials::RefreshToken(_)) {
            scopes = vec![scopes.join(" ")];
        }
        let mut fields: Vec<_> = scopes.iter().map(|scope| ("scope", scope.as_str())).collect();
        fields.extend(service.map(|service| ("service", service)));
        let request = match credentials {
            Credentials::Anonymous => self.http.get(realm.clone()).query(&fields),
            Credentials::Password(user, password) => {
                self.http.get(realm.clone()).query(&fields).basic_auth(user, Some(password))
            }
            Credentials::RefreshToken(token) => {
                fields.extend([
                    ("grant_type", "refresh_token"),
                    ("client_id", "imgbuild"),
                    ("refresh_token", token),
                ]);
                let form =
                    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
                let length = form.len() as u64;
                // A body that is a stream is sent only once, so no redirect takes the token elsewhere.
                self.http
                    .post(realm.clone())
                    .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(Body::sized(Cursor::new(form), length))
            }
        };
        let response = http::send(request)?;
        if !response.status().is_success() {
            return Err(ErrorResponse::from_response(response).into());
        }
        // The parser's message could quote a token.
        serde_json::from_reader(response.take(MAX_TOKEN_RESPONSE_SIZE))
            .map_err(|_| anyhow!("the token service's answer is damaged").into())
    }
}
