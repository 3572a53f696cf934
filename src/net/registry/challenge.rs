//! Reads how a registry wants its clients to log in, and which token service may get the password.

use anyhow::{Result, ensure};
use reqwest::blocking::Response;
use reqwest::header::WWW_AUTHENTICATE;
use url::Url;

use crate::net::fetch::urls::is_loopback;

pub enum Challenge {
    Basic,
    Bearer { realm: Option<Url>, service: Option<String> },
}

impl Challenge {
    /// A server to which the registry redirects has no say in where the password goes.
    pub fn from_response(response: &Response, registry: &Url) -> Option<Self> {
        if response.url().origin() != registry.origin() {
            return None;
        }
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

/// Refuses a token service on plain HTTP for a registry on HTTPS, which oci-client does not.
pub fn check_realm(realm: &Url, registry: &Url) -> Result<()> {
    ensure!(
        realm.scheme() == "https"
            || registry.scheme() != "https"
            || (is_loopback(registry) && is_loopback(realm)),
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
        assert!(!is_allowed("http://auth.example", "https://localhost"));
    }
}
