//! Recognizes passwords and tokens in text, so that they can be refused or masked.

mod assignments;
#[cfg(test)]
mod tests;
mod values;

use std::ops::Range;
use std::sync::Mutex;

pub use assignments::{are_assigned_in, are_in_command, are_in_settings};

use super::parallel::lock;
use values::{is_placeholder, looks_random};

/// How the tokens of well-known services start, and how many characters follow at least.
const TOKEN_PREFIXES: [(&str, usize); 14] = [
    ("AIza", 35),
    ("gho_", 30),
    ("ghp_", 30),
    ("ghs_", 30),
    ("ghu_", 30),
    ("github_pat_", 30),
    ("glcbt-", 20),
    ("gldt-", 20),
    ("glpat-", 20),
    ("hf_", 34),
    ("nvapi-", 30),
    ("pypi-AgE", 30),
    ("sk-", 40),
    ("xoxb-", 30),
];
const PRIVATE_KEY_MARK: &str = "PRIVATE KEY-----";

/// A shorter value would be found in ordinary words.
const MIN_MASKED_LENGTH: usize = 6;

static KNOWN_SECRETS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Whether `text` has an address with a credential, a private key, or the token of a well-known
/// service.
pub fn are_in(text: &str) -> bool {
    !found_in(text).is_empty() || private_key_start(text).is_some()
}

/// Returns the offset of a private key's heading. A heading with no key after it does not count.
pub fn private_key_start(text: &str) -> Option<usize> {
    text.match_indices(PRIVATE_KEY_MARK).map(|(at, _)| at).find(|at| {
        let mut lines = text[at + PRIVATE_KEY_MARK.len()..].lines().take(5);
        lines.any(|line| line.split(|c| !values::is_base64(c)).any(values::is_base64_key))
    })
}

/// Like [`are_in`], for the address of a package repository. Some services put a token into its path.
pub fn are_in_repository(address: &str) -> bool {
    let has_conda_token = address.starts_with("http") && address.contains("/t/");
    are_in(address) || has_conda_token || random_path_parts(address).next().is_some()
}

/// Whether a variable or a label holds a credential, by its name or by its value.
pub fn are_in_variable(name: &str, value: &str) -> bool {
    values::is_secret(name, value) || are_in(value) || are_in_command(value)
}

/// Makes [`masked`] hide `secret` from now on, whatever it looks like.
pub fn always_mask(secret: String) {
    if secret.len() >= MIN_MASKED_LENGTH {
        lock(&KNOWN_SECRETS).push(secret);
    }
}

/// Replaces with stars all that may be a credential. The length stays, so that spans still fit.
pub fn masked(text: &str) -> String {
    let mut secrets = found_in(text);
    secrets.extend(words(text).flat_map(random_path_parts));
    // A short token looks like the name of a user.
    secrets.extend(addresses(text).filter_map(|(scheme, address)| http_user(scheme, address)));
    for known in lock(&KNOWN_SECRETS).iter() {
        secrets.extend(text.matches(known.as_str()));
    }
    let mut masked = text.to_owned();
    for secret in secrets {
        masked.replace_range(span_in(text, secret), &"*".repeat(secret.len()));
    }
    masked
}

/// `part` is a slice of `text`.
fn span_in(text: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || "\"'`".contains(c))
}

fn random_path_parts(word: &str) -> impl Iterator<Item = &str> {
    let address = ["https://", "http://"].iter().find_map(|scheme| word.split_once(scheme));
    let (_, address) = address.unwrap_or_default();
    let (_host, path) = address.split_once('/').unwrap_or_default();
    path.split(['/', '-', '_']).filter(|part| looks_random(part))
}

/// Returns the text before and after each `://`.
fn addresses(text: &str) -> impl Iterator<Item = (&str, &str)> {
    words(text).flat_map(|word| {
        word.match_indices("://")
            .map(|(at, separator)| (&word[..at], &word[at + separator.len()..]))
    })
}

fn found_in(text: &str) -> Vec<&str> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let mut found: Vec<_> = text.split(|c| !is_in_word(c)).filter(|word| is_token(word)).collect();
    for (scheme, address) in addresses(text) {
        found.extend(login(address));
        found.extend(http_user(scheme, address).filter(|user| is_token_as_user(user)));
        found.extend(conda_token(address));
        found.extend(secret_parameters(address));
    }
    found.extend(authorizations(text));
    found
}

/// Returns the credentials of HTTP's `Bearer` and `Basic` schemes.
fn authorizations(text: &str) -> impl Iterator<Item = &str> {
    words(text).zip(words(text).skip(1)).filter_map(|(scheme, rest)| {
        let value = rest.split(|c| !values::is_base64(c) && !"-_.".contains(c)).next()?;
        let is_secret = match scheme.rsplit([':', '=']).next()? {
            "Bearer" | "bearer" => value.starts_with("eyJ") || values::looks_generated(value),
            "Basic" => values::is_encoded_login(value),
            _ => false,
        };
        is_secret.then_some(value)
    })
}

fn is_token(word: &str) -> bool {
    TOKEN_PREFIXES.iter().any(|(prefix, length)| {
        word.strip_prefix(prefix).is_some_and(|rest| {
            rest.len() >= *length
                && rest.contains(|c: char| c.is_ascii_uppercase())
                && rest.contains(|c: char| c.is_ascii_lowercase())
        })
    })
}

fn user_info(address: &str) -> Option<&str> {
    let (login, host) = address.split(['/', '?', '#']).next()?.rsplit_once('@')?;
    // An image's reference has an `@` before its digest.
    (!host.starts_with("sha256:")).then_some(login)
}

/// Returns `USER:PASSWORD`.
fn login(address: &str) -> Option<&str> {
    let login = user_info(address)?;
    let ((secret, "" | "x-oauth-basic") | (_, secret)) = login.split_once(':')?;
    (!is_placeholder(secret)).then_some(login)
}

/// Returns a user that has no password. Over HTTP a token can take that place.
fn http_user<'a>(scheme: &str, address: &'a str) -> Option<&'a str> {
    let is_http = scheme.ends_with("http") || scheme.ends_with("https");
    user_info(address)
        .filter(|user| is_http && !user.contains(':') && *user != "git" && !is_placeholder(user))
}

fn is_token_as_user(user: &str) -> bool {
    let is_too_long = |part: &str| {
        part.len() >= 32 || part.len() >= 20 && part.bytes().filter(u8::is_ascii_digit).count() > 4
    };
    values::looks_generated(user) || user.split(['-', '_', '.', '%']).any(is_too_long)
}

/// conda writes `/t/TOKEN/CHANNEL`. Forums write `/t/TITLE/NUMBER`, or only one of the two.
fn conda_token(address: &str) -> Option<&str> {
    let (_, rest) = address.split_once("/t/")?;
    let mut parts = rest.split(['?', '#']).next()?.split('/');
    let token = parts.next()?;
    let has_channel = parts.next().is_some_and(|part| part.contains(char::is_alphabetic));
    let digits = token.bytes().filter(u8::is_ascii_digit).count();
    let is_title = token.split('-').filter(|word| word.bytes().any(|byte| byte > b'f')).count() > 2;
    // The tokens of anaconda.org have two letters of the user's name in front.
    let is_generated =
        [Some(token), token.get(3..)].into_iter().flatten().any(values::looks_generated);
    (digits >= 6 && digits < token.len() && !is_title && (has_channel || is_generated))
        .then_some(token)
}

fn secret_parameters(address: &str) -> impl Iterator<Item = &str> {
    let (_, query) = address.split_once('?').unwrap_or_default();
    query.split(['&', ';', '#']).filter_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        values::is_secret_parameter(name, value).then_some(value)
    })
}
