//! Where a repository is, whom it trusts, and how a request gets its credentials.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::AUTHORIZATION;
use reqwest::{Certificate, StatusCode};
use url::Url;

use super::auth::Authenticator;
use super::refusal;
use crate::base::diagnostic::Diagnostic;
use crate::format::oci::{DOCKER_HUB, Name};
use crate::net::fetch::http::{self, AttemptError, is_loopback};
use crate::net::fetch::{Gateway, join};
use crate::system::config::Config;
use crate::system::host;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Goes through the registry's entry in `[mirrors]`, if it has one.
    Pull,
    Push,
}

pub struct Connection {
    client: Client,
    /// `SCHEME://HOST/v2/REPOSITORY`
    base: Url,
    authenticator: Authenticator,
}

impl Connection {
    pub fn open(config: &Config, name: &Name, access: Access) -> Result<Self> {
        let mirror = config.mirrors.get(&name.registry).filter(|_| access == Access::Pull);
        let own_host =
            if name.registry == DOCKER_HUB { "registry-1.docker.io" } else { &name.registry };
        let mut root = mirror.cloned().map_or_else(|| format!("https://{own_host}").parse(), Ok)?;
        let host = mirror.map_or(name.registry.clone(), |mirror| {
            mirror[url::Position::BeforeHost..url::Position::AfterPort].into()
        });
        // A mirror's path is a prefix of its repositories' names, as in a pull-through cache.
        let repository = format!("{}/{}", root.path().trim_matches('/'), name.repository);
        let repository = repository.trim_start_matches('/');
        let authenticator = Authenticator::new(&host, repository, access, &root);
        root.set_path("");
        root.set_password(None).and(root.set_username("")).ok();

        let settings = config.registries.get(&host);
        let client =
            http::client(&root, certificates(&host, settings.and_then(|it| it.ca.clone()))?)?;
        let may_be_plain =
            config.plain_http || settings.is_some_and(|it| it.plain_http) || is_loopback(&root);
        let (root, greeting) = greet(&client, &root, may_be_plain && mirror.is_none())?;
        authenticator.take_challenge(&greeting, None);
        Ok(Self { client, base: join(&root, &format!("v2/{repository}")), authenticator })
    }

    pub fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{path}", self.base.path()));
        url
    }
}

impl Gateway for Connection {
    /// Credentials go to the registry's own origin alone. If they are refused, it gets new ones once.
    fn send(
        &self,
        url: &Url,
        request: &dyn Fn(&Client) -> Result<RequestBuilder>,
    ) -> Result<Response, AttemptError> {
        if url.origin() != self.base.origin() {
            return http::send(request(&self.client)?);
        }
        let mut is_first = true;
        loop {
            let authorization = self.authenticator.authorization(&self.client, &self.base)?;
            let headers =
                authorization.iter().map(|value| (AUTHORIZATION, value.clone())).collect();
            let response = http::send(request(&self.client)?.headers(headers))?;
            // Where it redirected to has no say in where credentials go.
            if response.status() != StatusCode::UNAUTHORIZED
                || response.url().origin() != self.base.origin()
            {
                return Ok(response);
            }
            if !std::mem::take(&mut is_first) {
                return Err(refusal(response).into());
            }
            self.authenticator.take_challenge(&response, authorization.as_ref());
        }
    }
}

/// Finds out whether the registry speaks HTTPS, and how it wants to be asked.
fn greet(client: &Client, root: &Url, may_be_plain: bool) -> Result<(Url, Response)> {
    let plain: Url = root.as_str().replacen("https", "http", 1).parse()?;
    let subject = &root[url::Position::BeforeHost..url::Position::AfterPort];
    http::retry(subject, || {
        let ask = |root: &Url| Ok((root.clone(), http::send(client.get(root.join("/v2/")?))?));
        match ask(root) {
            // An untrusted certificate is final, and so no reason to go without one.
            Err(AttemptError::Passing { .. }) if may_be_plain => ask(&plain),
            Err(AttemptError::Passing { error, .. })
                if format!("{error:#}").contains("corrupt message") =>
            {
                Err(error
                    .context(
                        Diagnostic::failure("it does not speak HTTPS")
                            .hint("pass `--plain-http` if you trust the network"),
                    )
                    .into())
            }
            answer => answer,
        }
    })
}

/// The private CAs that the settings, Podman and Docker have for `host`.
fn certificates(host: &str, configured: Option<PathBuf>) -> Result<Vec<Certificate>> {
    let personal = host::user_folder("XDG_CONFIG_HOME", ".config").map(|it| it.join("containers"));
    let mut files = Vec::from_iter(configured);
    for folder in personal.into_iter().chain(["/etc/containers", "/etc/docker"].map(PathBuf::from))
    {
        let folder = folder.join("certs.d").join(host);
        let names =
            host::list(&folder).unwrap_or_default().into_iter().map(|name| folder.join(name));
        files.extend(names.filter(|file| file.extension().is_some_and(|it| it == "crt")));
    }
    let mut certificates = Vec::new();
    for file in files {
        let is_bad = || {
            Diagnostic::bad_input(format!("`{}` holds no certificate in PEM form", file.display()))
        };
        let found = Certificate::from_pem_bundle(&fs_err::read(&file)?).with_context(is_bad)?;
        ensure!(!found.is_empty(), is_bad());
        certificates.extend(found);
    }
    Ok(certificates)
}
