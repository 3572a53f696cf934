//! Logs in to a registry that asks for it, and renews the token in time.
//!
//! Credentials are looked up only when a registry asks for them, and a rejected token is replaced.

use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use oci_client::token_cache::{RegistryToken, RegistryTokenType};
use reqwest::blocking::{Client, Response};
use reqwest::header::{HeaderValue, WWW_AUTHENTICATE};
use url::Url;

use super::Access;
use super::blocking_client::BlockingClient;
use super::credentials::{self, Credentials};
use super::endpoint::Endpoint;
use super::error_response::ErrorResponse;
use super::login::Login;
use crate::base::parallel::lock;
use crate::net::fetch::http;
use crate::net::fetch::urls::is_loopback;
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
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    challenge: Option<Challenge>,
    /// They are looked up at the first challenge, since a credential helper may prompt.
    credentials: Option<Credentials>,
    login: Option<Login>,
}

/// How a registry wants its clients to log in.
enum Challenge {
    Basic,
    Bearer { realm: Option<Url>, service: Option<String> },
}

impl Challenge {
    fn from_response(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE);
        let mut challenges = headers
            .iter()
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten();
        challenges.find_map(|challenge| {
            let parameter = |name: &str| {
                let mut parameters = challenge.params.iter();
                let (_, value) = parameters.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
                Some(value.to_unescaped())
            };
            match challenge.scheme.to_lowercase().as_str() {
                "basic" => Some(Self::Basic),
                "bearer" => Some(Self::Bearer {
                    realm: parameter("realm").and_then(|realm| realm.parse().ok()),
                    service: parameter("service"),
                }),
                _ => None,
            }
        })
    }
}

impl Session {
    pub fn open(mut endpoint: Endpoint, access: Access) -> Result<Self> {
        let http = endpoint.http_client()?;
        let state = State {
            challenge: Challenge::from_response(&endpoint.ping(&http)?),
            credentials: endpoint.mirror.as_ref().and_then(Credentials::from_url),
            login: None,
        };
        Ok(Self { endpoint, access, oci: Mutex::default(), http, state: Mutex::new(state) })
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
        if self.is_registry(response.url())
            && let Some(challenge) = Challenge::from_response(response)
        {
            state.challenge = Some(challenge);
        }
        state.login.take_if(|login| rejected.is_some_and(|rejected| rejected.time == login.time));
    }

    /// Logs in if that is due. Returns `None` if the registry is to be used anonymously.
    pub fn login(&self) -> Result<Option<Login>, AttemptError> {
        let state = &mut *lock(&self.state);
        let Some(challenge) = &state.challenge else { return Ok(None) };
        if state.login.as_ref().is_some_and(|login| login.time.elapsed() < RENEW_AFTER) {
            return Ok(state.login.clone());
        }
        let credentials = match &mut state.credentials {
            Some(credentials) => credentials,
            unknown => {
                unknown.insert(credentials::find(&self.endpoint.host, &self.endpoint.repository)?)
            }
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
                let token = self.request_token(realm, service.as_deref(), credentials)?;
                // oci-client would panic on a token that does not fit in a header.
                HeaderValue::try_from(token.token())?;
                RegistryTokenType::Bearer(token)
            }
        };
        state.login = Some(Login { token, time });
        Ok(state.login.clone())
    }

    /// This does not use oci-client, which knows no refresh tokens, and sees no challenge
    /// but that of `/v2/`. Nor do its errors tell a busy token service from a wrong password.
    fn request_token(
        &self,
        realm: &Url,
        service: Option<&str>,
        credentials: &Credentials,
    ) -> Result<RegistryToken, AttemptError> {
        let actions = if self.access == Access::Push { "pull,push" } else { "pull" };
        let scope = format!("repository:{}:{actions}", self.endpoint.repository);
        let mut fields = vec![("scope", scope.as_str())];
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
                self.http.post(realm.clone()).form(&fields)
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

/// Refuses a token service on plain HTTP for a registry on HTTPS, which oci-client does not.
fn check_realm(realm: &Url, registry: &Url) -> Result<()> {
    ensure!(
        realm.scheme() == "https" || registry.scheme() != "https" || is_loopback(registry),
        "its token service is not on HTTPS, so credentials cannot be sent there"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_on_https_needs_a_token_service_on_https() {
        let is_allowed = |realm: &str, registry: &str| {
            check_realm(&realm.parse().unwrap(), &registry.parse().unwrap()).is_ok()
        };
        assert!(is_allowed("https://auth.example", "https://registry.example"));
        assert!(is_allowed("http://auth.example", "http://registry.example"));
        assert!(!is_allowed("http://auth.example", "https://registry.example"));
    }
}
