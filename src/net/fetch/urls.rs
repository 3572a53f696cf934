//! Joins URLs, takes them apart, and hides their secrets from messages.

use url::{Host, Position, Url};

/// Returns the URL of `path` under `base`.
pub fn join(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().extend(path.split('/'));
    }
    // Object stores read a plus as a space. apt escapes it too.
    url.set_path(&url.path().replace('+', "%2b"));
    url
}

/// Formats a URL for a message, without the parts that could be secret.
pub fn redacted(url: &Url) -> String {
    let mut url = without_credentials(url);
    url.set_query(None);
    // conda puts its tokens in the path, as `/t/TOKEN/`.
    if let Some((before, rest)) = url.as_str().split_once("/t/")
        && let Some((_token, after)) = rest.split_once('/')
    {
        return format!("{before}/t/***/{after}");
    }
    url.into()
}

pub fn without_credentials(url: &Url) -> Url {
    let mut url = url.clone();
    // These fail only for a kind of URL that cannot have credentials.
    url.set_password(None).ok();
    url.set_username("").ok();
    url
}

/// Returns `HOST`, or `HOST:PORT` if the port is not the scheme's default.
pub fn host_and_port(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}
