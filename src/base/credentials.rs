//! Recognizes passwords and tokens in text, so that they can be refused or masked.

use std::ops::Range;
use std::sync::Mutex;

use super::parallel::lock;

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
/// The endings of a name that stands for a credential, without case and separators.
const SECRET_NAMES: [&str; 11] = [
    "accesskey",
    "apikey",
    "credential",
    "credentials",
    "passphrase",
    "passwd",
    "password",
    "privatekey",
    "secret",
    "secretkey",
    "token",
];
/// These endings have other uses too, so they count only with a value that looks random.
const AMBIGUOUS_NAMES: [&str; 4] = ["auth", "key", "pass", "pat"];
/// These endings stand for a credential only in the query of an address.
const SECRET_PARAMETERS: [&str; 4] = ["auth", "jwt", "sig", "signature"];
const SWITCHES: [&str; 9] = ["0", "1", "false", "no", "none", "off", "on", "true", "yes"];

/// A shorter value would be found in ordinary words.
const MIN_MASKED_LENGTH: usize = 6;

static KNOWN_SECRETS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Whether `text` has an address with a credential, a private key, or the token of a well-known
/// service.
pub fn are_in(text: &str) -> bool {
    !found_in(text).is_empty() || text.contains("PRIVATE KEY-----")
}

/// Like [`are_in`], for the address of a package repository. Some services put a token into its path.
pub fn are_in_repository(address: &str) -> bool {
    let has_conda_token = address.starts_with("http") && address.contains("/t/");
    are_in(address) || has_conda_token || random_path_parts(address).next().is_some()
}

/// Whether a variable or a label holds a credential, by its name or by its value.
pub fn are_in_variable(name: &str, value: &str) -> bool {
    // A path says where a secret is, and a tokenizer's special tokens are in brackets.
    names_secret(name, value) && !value.starts_with(['/', '.', '~', '[']) || are_in(value)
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

/// Whether `word` is a long run of digits and of letters in both cases, which change too often for
/// it to be a name.
fn looks_random(word: &str) -> bool {
    let kinds = [u8::is_ascii_digit, u8::is_ascii_lowercase, u8::is_ascii_uppercase];
    let sequence: Vec<_> =
        word.bytes().map(|byte| kinds.iter().position(|is_kind| is_kind(&byte))).collect();
    let changes = sequence.windows(2).filter(|pair| pair[0] != pair[1]).count();
    word.len() >= 16
        && !sequence.contains(&None)
        && (0..kinds.len()).all(|kind| sequence.contains(&Some(kind)))
        && changes * 5 >= word.len() * 2
}

fn found_in(text: &str) -> Vec<&str> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let mut found: Vec<_> = text.split(|c| !is_in_word(c)).filter(|word| is_token(word)).collect();
    for word in words(text) {
        for (at, separator) in word.match_indices("://") {
            let (scheme, address) = (&word[..at], &word[at + separator.len()..]);
            found.extend(login(scheme, address));
            found.extend(conda_token(address));
            found.extend(secret_parameters(address));
        }
    }
    found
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

fn login<'a>(scheme: &str, address: &'a str) -> Option<&'a str> {
    let (login, host) = address.split(['/', '?', '#']).next()?.rsplit_once('@')?;
    let is_secret = match login.split_once(':') {
        Some((user, "" | "x-oauth-basic")) => !is_placeholder(user),
        Some((_, password)) => !is_placeholder(password),
        // Over HTTP a token can take the place of the user's name.
        None => {
            (scheme.ends_with("http") || scheme.ends_with("https"))
                && login != "git"
                && !is_placeholder(login)
        }
    };
    // An image's reference has an `@` before its digest.
    (is_secret && !host.starts_with("sha256:")).then_some(login)
}

/// conda writes `/t/TOKEN/`. Forums have `/t/` too, before a title or a number.
fn conda_token(address: &str) -> Option<&str> {
    let (_, rest) = address.split_once("/t/")?;
    let token = rest.split('/').next()?;
    let digits = token.bytes().filter(u8::is_ascii_digit).count();
    let is_title = token.split('-').filter(|word| word.bytes().any(|byte| byte > b'f')).count() > 2;
    (digits >= 6 && digits < token.len() && !is_title).then_some(token)
}

fn secret_parameters(address: &str) -> impl Iterator<Item = &str> {
    let (_, query) = address.split_once('?').unwrap_or_default();
    query.split(['&', ';', '#']).filter_map(|parameter| {
        let (name, value) = parameter.split_once('=')?;
        let is_signature = ends_with_one_of(name, &SECRET_PARAMETERS) && !is_placeholder(value);
        (is_signature || names_secret(name, value)).then_some(value)
    })
}

fn names_secret(name: &str, value: &str) -> bool {
    ends_with_one_of(name, &SECRET_NAMES) && !is_placeholder(value)
        || ends_with_one_of(name, &AMBIGUOUS_NAMES) && looks_random(value)
}

fn ends_with_one_of(name: &str, endings: &[&str]) -> bool {
    let name = name.to_lowercase().replace(['-', '.', '_'], "");
    endings.iter().any(|ending| name.ends_with(ending))
}

/// Whether `value` only stands for a credential, or switches the use of one on or off.
fn is_placeholder(value: &str) -> bool {
    value.is_empty()
        || value.starts_with(['$', '{', '<', '*', '…'])
        || SWITCHES.iter().any(|switch| value.eq_ignore_ascii_case(switch))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_credential_is_masked() {
        for (text, expected) in [
            ("'https://me:pé@example.com/a@v1'", "'https://******@example.com/a@v1'"),
            ("git+https://abc@example.com/a", "git+https://***@example.com/a"),
            ("https://a.test/f?ref=1&private_token=ab", "https://a.test/f?ref=1&private_token=**"),
            ("https://a.test/f?X-Amz-Signature=ab#x", "https://a.test/f?X-Amz-Signature=**#x"),
            ("https://a.test/x7Kq2mZp9RtB4vNc/a", "https://a.test/****************/a"),
            ("https://a.test/t/ab-012345/main", "https://a.test/t/*********/main"),
        ] {
            assert_eq!(masked(text), expected);
        }
    }

    #[test]
    fn ordinary_text_has_no_credentials() {
        for text in [
            "# see https://example.com/t/a-topic/1234567",
            "https://example.com/t/why-is-torch-2-4-1-slow-on-4090/1",
            "git+ssh://git@example.com/a/b@v0.3.0",
            "ssh://alice@example.com/a",
            "docker://debian:13@sha256:0123",
            "https://me:${TOKEN}@example.com/a?token=$TOKEN&tokenizer=bpe",
            "hf_transfer hf_hub_download_with_a_very_long_name_indeed",
        ] {
            assert!(!are_in(text), "{text}");
        }
    }

    #[test]
    fn a_variable_is_judged_by_its_name_and_its_value() {
        for (name, value, is_secret) in [
            ("PGPASSWORD", "abc", true),
            ("hfToken", "abc", true),
            ("SERVICE_KEY", "x7Kq2mZp9RtB4vNc", true),
            ("SORT_KEY", "name", false),
            ("TOKENIZERS_PARALLELISM", "auto", false),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", false),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/run/key.json", false),
        ] {
            assert_eq!(are_in_variable(name, value), is_secret, "{name}");
        }
    }

    #[test]
    fn a_token_in_a_path_is_told_from_a_name() {
        assert!(looks_random("x7Kq2mZp9RtB4vNc"));
        assert!(!looks_random("PyTorch2Nightly2024") && !looks_random("0123456789abcdef0123"));
    }
}
