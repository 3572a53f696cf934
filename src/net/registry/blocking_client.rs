//! Sets oci-client up for one repository, and runs its futures for synchronous callers.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::secrets::RegistryAuth;
use oci_client::token_cache::RegistryTokenType;
use oci_client::{Client, Reference, RegistryOperation};
use tokio::runtime::Runtime;

use super::endpoint::Endpoint;
use super::login::Login;
use crate::base::parallel::lock;
use crate::net::fetch::http;
use crate::net::fetch::urls::{host_and_port, is_loopback};

pub struct BlockingClient {
    /// The repository. Its tag is a placeholder.
    pub repository: Reference,
    runtime: Runtime,
    /// The client, and the time of the login that it was made for.
    current: Mutex<Option<(Client, Option<Instant>)>>,
}

impl BlockingClient {
    pub fn new(endpoint: &Endpoint) -> Result<Self> {
        // oci-client also builds a default reqwest client, which knows no private CA and panics on
        // a machine with no CA certificates. Building one first turns that into an error.
        if !endpoint.ca_bundles.is_empty() {
            http::client(&endpoint.root, Vec::new())?;
        }
        let registry = host_and_port(&endpoint.root).into();
        Ok(Self {
            repository: Reference::with_tag(registry, endpoint.repository.clone(), "latest".into()),
            // The worker only drives the connections. Each caller polls its own future.
            runtime: tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()?,
            current: Mutex::default(),
        })
    }

    /// Returns a client that sends the token of `login`. Each login needs a new client, since oci-client
    /// never replaces the credentials that it was given.
    pub fn client(&self, endpoint: &Endpoint, login: Option<&Login>) -> Result<Client> {
        let time = login.map(|login| login.time);
        let mut current = lock(&self.current);
        if let Some((client, _)) = current.as_ref().filter(|(_, made_for)| *made_for == time) {
            return Ok(client.clone());
        }
        let client = Client::try_from(config(endpoint))?;
        if let Some(Login { token, .. }) = login {
            let auth = match token {
                RegistryTokenType::Basic(user, password) => {
                    RegistryAuth::Basic(user.clone(), password.clone())
                }
                RegistryTokenType::Bearer(token) => RegistryAuth::Bearer(token.token().into()),
            };
            self.runtime.block_on(async {
                client.store_auth_if_needed(self.repository.registry(), &auth).await;
                // Without these, it would ask `/v2/` whether to send a password.
                for operation in [RegistryOperation::Pull, RegistryOperation::Push] {
                    client.tokens.insert(&self.repository, operation, token.clone()).await;
                }
            });
        }
        *current = Some((client.clone(), time));
        Ok(client)
    }

    /// Runs `future` to its end, unless that takes longer than `timeout`.
    pub fn block_on<F: Future>(&self, timeout: Duration, future: F) -> io::Result<F::Output> {
        Ok(self.runtime.block_on(async { tokio::time::timeout(timeout, future).await })?)
    }
}

/// It sets no `read_timeout`, because that would also limit the whole of an upload.
fn config(endpoint: &Endpoint) -> ClientConfig {
    let is_https = endpoint.root.scheme() == "https";
    let mut config = ClientConfig {
        protocol: if is_https { ClientProtocol::Https } else { ClientProtocol::Http },
        extra_root_certificates: endpoint
            .ca_bundles
            .iter()
            .map(|bundle| Certificate { encoding: CertificateEncoding::Pem, data: bundle.clone() })
            .collect(),
        use_monolithic_push: true,
        connect_timeout: Some(http::CONNECT_TIMEOUT),
        user_agent: http::USER_AGENT,
        ..ClientConfig::default()
    };
    // A proxy cannot reach this machine's loopback interface. oci-client ignores the proxy variables
    // only if it is given a proxy, so it gets one from which every host is exempt.
    if is_loopback(&endpoint.root) {
        config.http_proxy = Some(endpoint.root.to_string());
        config.no_proxy = Some("*,0.0.0.0/0,::/0".into());
    }
    config
}
