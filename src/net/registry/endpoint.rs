//! Finds where a repository is served, with which scheme, and which private CAs to trust for it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reqwest::Certificate;
use reqwest::blocking::{Client, Response};
use url::Url;

use super::Access;
use crate::base::diagnostic::Diagnostic;
use crate::format::oci::{DOCKER_HUB, Name};
use crate::net::fetch::urls::{host_and_port, is_loopback, without_credentials};
use crate::net::fetch::{Fetcher, http};
use crate::net::retry::{AttemptError, retry};
use crate::system::host;

/// A repository in a registry, or in the registry's mirror.
pub struct Endpoint {
    /// The name under which settings and logins know the server.
    pub host: String,
    /// `SCHEME://HOST/`
    pub root: Url,
    pub repository: String,
    /// The mirror's URL as it was configured, which may hold credentials.
    pub mirror: Option<Url>,
    /// Whether the server is the registry of the image that the command line names.
    pub is_named: bool,
    /// The contents of the PEM files with the server's private CAs.
    pub ca_bundles: Vec<Vec<u8>>,
    may_use_plain_http: bool,
}

impl Endpoint {
    pub fn new(fetcher: &Fetcher<'_>, name: &Name, access: Access) -> Result<Self> {
        let config = fetcher.config;
        let mirror = match access {
            Access::Pull => config.mirrors.get(&name.registry),
            Access::Push => None,
        };
        let (host, mut root) = match mirror {
            Some(mirror) => (host_and_port(mirror), without_credentials(mirror)),
            None if name.registry == DOCKER_HUB => {
                (DOCKER_HUB, "https://registry-1.docker.io".parse()?)
            }
            None => (name.registry.as_str(), format!("https://{}", name.registry).parse()?),
        };
        // A mirror's path is a prefix of its repositories' names, as in a pull-through cache.
        let repository = format!("{}/{}", root.path().trim_matches('/'), name.repository);
        root.set_path("");

        let settings = config.registries.get(host);
        let allows_plain_http = config.plain_http
            || settings.is_some_and(|settings| settings.plain_http)
            || is_loopback(&root);
        let ca_files = ca_files(host, settings.and_then(|settings| settings.ca.as_deref()));
        Ok(Self {
            host: host.into(),
            root,
            repository: repository.trim_start_matches('/').into(),
            mirror: mirror.cloned(),
            is_named: mirror.is_none() && fetcher.named_registry.get() == Some(&name.registry),
            ca_bundles: ca_files.iter().map(|path| read_ca_bundle(path)).collect::<Result<_>>()?,
            // A mirror's URL states its scheme.
            may_use_plain_http: allows_plain_http && mirror.is_none(),
        })
    }

    pub fn http_client(&self) -> Result<Client> {
        let mut roots = Vec::new();
        for bundle in &self.ca_bundles {
            roots.extend(Certificate::from_pem_bundle(bundle)?);
        }
        http::client(&self.root, roots)
    }

    /// Requests `/v2/`, and switches to plain HTTP if HTTPS fails and that is allowed.
    pub fn ping(&mut self, client: &Client) -> Result<Response> {
        let plain_root: Url = self.root.as_str().replacen("https", "http", 1).parse()?;
        let ping = |root: &Url| Ok((root.clone(), http::send(client.get(root.join("/v2/")?))?));
        let (root, response) = retry(host_and_port(&self.root), || match ping(&self.root) {
            // An untrusted certificate is a fatal error, so it never leads to plain HTTP.
            // Nor does the answer of a busy server.
            Err(AttemptError::Transient { error, .. })
                if self.may_use_plain_http && error.is::<reqwest::Error>() =>
            {
                ping(&plain_root)
            }
            Err(AttemptError::Transient { error, .. })
                if format!("{error:#}").contains("corrupt message") =>
            {
                let advice = Diagnostic::failure("it does not speak HTTPS")
                    .hint("pass `--plain-http` if you trust the network");
                Err(error.context(advice).into())
            }
            result => result,
        })?;
        self.root = root;
        Ok(response)
    }

    /// Returns the URL of `path` in the repository.
    pub fn url(&self, path: &str) -> Url {
        let mut url = self.root.clone();
        url.set_path(&format!("v2/{}/{path}", self.repository));
        url
    }
}

/// Lists the files of private CAs that the settings, Podman and Docker have for `host`.
fn ca_files(host: &str, configured: Option<&Path>) -> Vec<PathBuf> {
    let user_folder =
        host::user_folder("XDG_CONFIG_HOME", ".config").map(|config| config.join("containers"));
    let system_folders = ["/etc/containers", "/etc/docker"].map(PathBuf::from);
    let mut files: Vec<_> = configured.map(PathBuf::from).into_iter().collect();
    for folder in user_folder.into_iter().chain(system_folders) {
        let folder = folder.join("certs.d").join(host);
        for name in host::list(&folder).unwrap_or_default() {
            let file = folder.join(name);
            if file.extension().is_some_and(|extension| extension == "crt") {
                files.push(file);
            }
        }
    }
    files
}

fn read_ca_bundle(path: &Path) -> Result<Vec<u8>> {
    let invalid =
        || Diagnostic::bad_input(format!("`{}` holds no certificate in PEM form", path.display()));
    let bundle = fs_err::read(path)?;
    ensure!(!Certificate::from_pem_bundle(&bundle).with_context(invalid)?.is_empty(), invalid());
    Ok(bundle)
}
