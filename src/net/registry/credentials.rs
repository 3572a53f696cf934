//! Finds the user's credentials for a registry: in Podman's, Apptainer's, Singularity's and Docker's
//! files and their helpers, and then in Apptainer's variables.

use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
use std::path::PathBuf;

use anyhow::{Result, bail};
use docker_credential::{CredentialRetrievalError, DockerCredential, get_credential_from_reader};
use percent_encoding::percent_decode_str;
use url::Url;

use super::endpoint::Endpoint;
use crate::base::diagnostic::Diagnostic;
use crate::format::oci::{DOCKER_HUB, Name};
use crate::net::fetch::Fetcher;
use crate::system::host;

/// This type has no `Debug`, so that it cannot be printed.
pub enum Credentials {
    Anonymous,
    Password(String, String),
    RefreshToken(String),
}

impl Credentials {
    /// Returns the user name and password that `url` holds, if it has a password.
    pub fn from_url(url: &Url) -> Option<Self> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        Some(Self::Password(decode(url.username()), decode(url.password()?)))
    }
}

impl Fetcher<'_> {
    /// Says that the command line names this image. Apptainer's variables hold the login of one
    /// registry and do not say which, so only the registry of the first such image gets them.
    pub fn set_named_registry(&self, image: &Name) {
        self.named_registry.get_or_init(|| image.registry.clone());
    }
}

pub fn find(endpoint: &Endpoint) -> Result<Credentials> {
    let Endpoint { host: registry, repository, .. } = endpoint;
    for path in auth_files() {
        let content = match fs_err::read(&path) {
            Ok(content) => content,
            // A file that is closed to us is another user's, as after `su`.
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => {
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let json = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content);
        if json.trim_ascii().is_empty() {
            continue;
        }
        let server = server_key(json, registry, repository);
        let problem = match get_credential_from_reader(json, &server) {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                return Ok(Credentials::Password(user, password));
            }
            Ok(DockerCredential::IdentityToken(token)) => {
                return Ok(Credentials::RefreshToken(token));
            }
            Err(CredentialRetrievalError::NoCredentialConfigured) => continue,
            Err(CredentialRetrievalError::HelperFailure { stdout, .. })
                if stdout.contains("credentials not found") =>
            {
                continue;
            }
            // What a helper prints may be a secret, so none of it is repeated.
            Err(
                CredentialRetrievalError::HelperFailure { .. }
                | CredentialRetrievalError::HelperCommunicationError
                | CredentialRetrievalError::MalformedHelperResponse,
            ) => "its credential helper is missing or failed",
            Err(_) => "it is damaged",
        };
        bail!(
            Diagnostic::failure(format!(
                "cannot get credentials for `{registry}` from `{}`: {problem}",
                path.display()
            ))
            .hint("log in again, or remove the entry")
        );
    }
    // The variables name no registry, so they come after any login for this one.
    Ok(from_variables().filter(|_| endpoint.is_named).unwrap_or(Credentials::Anonymous))
}

pub fn from_variables() -> Option<Credentials> {
    Some(Credentials::Password(apptainer_variable("USERNAME")?, apptainer_variable("PASSWORD")?))
}

fn apptainer_variable(name: &str) -> Option<String> {
    host::text_variable(&format!("APPTAINER_DOCKER_{name}"))
        .or_else(|| host::text_variable(&format!("SINGULARITY_DOCKER_{name}")))
}

/// Lists the files in which logins are kept, in order of precedence.
fn auth_files() -> impl Iterator<Item = PathBuf> {
    let inside = |folder: Option<PathBuf>, name| Some(folder?.join(name));
    [
        host::path_variable("REGISTRY_AUTH_FILE"),
        inside(host::path_variable("XDG_RUNTIME_DIR"), "containers/auth.json"),
        Some(format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()).into()),
        inside(host::user_folder("XDG_CONFIG_HOME", ".config"), "containers/auth.json"),
        inside(host::user_folder("APPTAINER_CONFIGDIR", ".apptainer"), "docker-config.json"),
        inside(host::user_folder("SINGULARITY_CONFIGDIR", ".singularity"), "docker-config.json"),
        inside(host::user_folder("DOCKER_CONFIG", ".docker"), "config.json"),
    ]
    .into_iter()
    .flatten()
}

/// Returns the key under which an auth file has the registry's login.
fn server_key(json: &[u8], registry: &str, repository: &str) -> String {
    let file: serde_json::Value = serde_json::from_slice(json).unwrap_or_default();
    if file["credHelpers"].get(registry).is_some() {
        return registry.into();
    }
    // Podman can log in to one namespace of a registry. The longest match wins.
    let path = format!("{registry}/{repository}/");
    let mut namespaces = path.rmatch_indices('/').map(|(end, _)| &path[..end]);
    match namespaces.find(|key| file["auths"].get(key).is_some()) {
        Some(key) => key.into(),
        None if registry == DOCKER_HUB => "https://index.docker.io/v1/".into(),
        None => registry.into(),
    }
}
