//! Finds what the user has logged in with: in Podman's, Apptainer's and Docker's files and their
//! helpers, and then in Apptainer's variables.

use std::path::PathBuf;

use anyhow::{Result, bail};
use docker_credential::{
    CredentialRetrievalError as Failure, DockerCredential, get_credential_from_reader,
};

use crate::base::diagnostic::Diagnostic;
use crate::format::oci::DOCKER_HUB;
use crate::system::host;

/// It has no `Debug`, so that it cannot be printed.
pub enum Credentials {
    Anonymous,
    Password(String, String),
    RefreshToken(String),
}

pub fn find(registry: &str, repository: &str) -> Result<Credentials> {
    for path in files() {
        // A file that cannot be read is another user's, as after `su`.
        let Some(json) = std::fs::read(&path).ok().filter(|it| !it.trim_ascii().is_empty()) else {
            continue;
        };
        let server = server_key(&json, registry, repository);
        let problem = match get_credential_from_reader(json.as_slice(), &server) {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                return Ok(Credentials::Password(user, password));
            }
            Ok(DockerCredential::IdentityToken(token)) => {
                return Ok(Credentials::RefreshToken(token));
            }
            Err(Failure::NoCredentialConfigured) => continue,
            Err(Failure::HelperFailure { stdout, .. })
                if stdout.contains("credentials not found") =>
            {
                continue;
            }
            // What a helper prints may be a secret, so none of it is repeated.
            Err(
                Failure::HelperFailure { .. }
                | Failure::HelperCommunicationError
                | Failure::MalformedHelperResponse,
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
    // They name no registry, so a login for this very one comes first.
    let variable = |name| {
        ["APPTAINER", "SINGULARITY"]
            .iter()
            .find_map(|it| host::text_variable(&format!("{it}_DOCKER_{name}")))
    };
    let both = variable("USERNAME").zip(variable("PASSWORD"));
    Ok(both
        .map_or(Credentials::Anonymous, |(user, password)| Credentials::Password(user, password)))
}

fn files() -> impl Iterator<Item = PathBuf> {
    let inside = |folder: Option<PathBuf>, name| Some(folder?.join(name));
    [
        host::path_variable("REGISTRY_AUTH_FILE"),
        inside(host::path_variable("XDG_RUNTIME_DIR"), "containers/auth.json"),
        Some(format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()).into()),
        inside(host::user_folder("XDG_CONFIG_HOME", ".config"), "containers/auth.json"),
        inside(host::user_folder("APPTAINER_CONFIGDIR", ".apptainer"), "docker-config.json"),
        inside(host::user_folder("DOCKER_CONFIG", ".docker"), "config.json"),
    ]
    .into_iter()
    .flatten()
}

/// The name under which a file knows the registry. Podman can log in to one namespace of it.
fn server_key(json: &[u8], registry: &str, repository: &str) -> String {
    let file: serde_json::Value = serde_json::from_slice(json).unwrap_or_default();
    let whole = format!("{registry}/{repository}/");
    let mut namespaces = whole.rmatch_indices('/').map(|(end, _)| &whole[..end]);
    match namespaces.find(|key| file["auths"].get(key).is_some()) {
        _ if file["credHelpers"].get(registry).is_some() => registry.into(),
        Some(key) => key.into(),
        None if registry == DOCKER_HUB => "https://index.docker.io/v1/".into(),
        None => registry.into(),
    }
}
