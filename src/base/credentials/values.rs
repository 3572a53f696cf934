//! Tells a credential from an ordinary value, by its look and by the name that it stands under.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// The endings of a name whose value is a credential however short it is, without case and separators.
const PASSWORD_NAMES: [&str; 8] = [
    "accesskey",
    "apikey",
    "passphrase",
    "passwd",
    "password",
    "privatekey",
    "secret",
    "secretkey",
];
/// These endings count with a value that could be a token.
const TOKEN_NAMES: [&str; 3] = ["credential", "credentials", "token"];
/// These endings have other uses too, so they count only with a value that looks generated.
const AMBIGUOUS_NAMES: [&str; 5] = ["auth", "authorization", "key", "pass", "pat"];
/// Before `key`, these words say that it is no secret.
const PUBLIC_KEYS: [&str; 10] =
    ["apt", "build", "cache", "commit", "gpg", "hash", "host", "pgp", "pub", "public"];
/// Before `token`, these words say that it is a language model's.
const MODEL_TOKENS: [&str; 18] = [
    "bos",
    "cls",
    "end",
    "eos",
    "eot",
    "image",
    "mask",
    "max",
    "min",
    "pad",
    "padding",
    "per",
    "placeholder",
    "sep",
    "special",
    "start",
    "stop",
    "unk",
];
const SWITCHES: [&str; 10] = ["0", "1", "auto", "false", "no", "none", "off", "on", "true", "yes"];
/// What people write where a program insists on a credential that it does not use.
const DUMMIES: [&str; 7] = ["changeme", "dummy", "empty", "fake", "placeholder", "test", "unused"];
const FILE_EXTENSIONS: [&str; 8] = ["env", "json", "key", "pem", "toml", "txt", "yaml", "yml"];
const MIN_TOKEN_LENGTH: usize = 6;

/// Whether `value`, taken literally, is a credential under `name`.
pub fn is_secret(name: &str, value: &str) -> bool {
    if is_stand_in(value) || is_path(value) {
        return false;
    }
    let words = words_of(name);
    let (last, qualifier) = match &words[..] {
        [.., qualifier, last] => (last.as_str(), qualifier.as_str()),
        [last] => (last.as_str(), ""),
        [] => return false,
    };
    if ends_with_one_of(name, &PASSWORD_NAMES) {
        true
    } else if last == "tiktoken" || MODEL_TOKENS.contains(&qualifier) && last == "token" {
        looks_random(value)
    } else if ends_with_one_of(name, &TOKEN_NAMES) {
        could_be_token(value)
    } else {
        !PUBLIC_KEYS.contains(&qualifier)
            && (AMBIGUOUS_NAMES.contains(&last) && looks_generated(value)
                || ends_with_one_of(name, &AMBIGUOUS_NAMES) && looks_random(value))
    }
}

/// Like [`is_secret`], for the query of an address, where a name is seldom ambiguous.
pub fn is_secret_parameter(name: &str, value: &str) -> bool {
    let only_in_queries = ["auth", "jwt", "sig", "signature"];
    let names = [&PASSWORD_NAMES[..], &TOKEN_NAMES, &only_in_queries];
    names.iter().any(|names| ends_with_one_of(name, names)) && !is_placeholder(value)
        || ends_with_one_of(name, &AMBIGUOUS_NAMES) && looks_random(value)
}

/// Whether `value`, in text that a shell or a template may expand, only stands for a credential.
pub fn is_placeholder(value: &str) -> bool {
    value.is_empty() || value.starts_with(['$', '{', '<', '*', '…']) || is_one_of(value, &SWITCHES)
}

/// Like [`is_placeholder`], for a whole value. A password too may start with `$` or `<`.
fn is_stand_in(value: &str) -> bool {
    let is_reference = value.strip_prefix('$').is_some_and(|rest| {
        let name = rest.split('/').next().unwrap_or_default();
        rest.starts_with(['{', '('])
            || name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
            || name.chars().all(|c| c.is_ascii_lowercase() || c == '_')
    });
    let is_bracketed = [('{', '}'), ('<', '>'), ('[', ']')]
        .iter()
        .any(|(open, close)| value.starts_with(*open) && value.contains(*close));
    is_reference
        || is_bracketed
        || value.chars().all(|c| "*….?xX".contains(c))
        || ["xxxx", "_xxx", "...", "…"].iter().any(|filler| value.ends_with(filler))
        || is_one_of(value, &SWITCHES)
        || is_one_of(value, &DUMMIES)
        || value.to_lowercase().starts_with("your")
}

/// A path says where a secret is. A key in base64 may start with a slash too.
fn is_path(value: &str) -> bool {
    let has_extension =
        value.rsplit_once('.').is_some_and(|(_, extension)| is_one_of(extension, &FILE_EXTENSIONS));
    (value.starts_with(['/', '.', '~']) || has_extension) && !is_base64_key(value)
}

fn could_be_token(value: &str) -> bool {
    let is_number = value.len() < 12 && value.chars().all(|c| c.is_ascii_digit() || c == '.');
    value.len() >= MIN_TOKEN_LENGTH && value.is_ascii() && !is_number
}

/// Whether a program and not a person chose `value`. The fingerprint of a public key is not among
/// these, since it is written in capitals.
pub fn looks_generated(value: &str) -> bool {
    let is_hex = value.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f' | b'-'));
    is_hex && value.len() >= 32
        || value.split(['-', '_', '.']).any(looks_random)
        || is_base64_key(value)
        || is_encoded_login(value)
}

/// Whether `word` is a long run of digits and of letters in both cases, which change too often for
/// it to be a name.
pub fn looks_random(word: &str) -> bool {
    let kinds = [u8::is_ascii_digit, u8::is_ascii_lowercase, u8::is_ascii_uppercase];
    let sequence: Vec<_> =
        word.bytes().map(|byte| kinds.iter().position(|is_kind| is_kind(&byte))).collect();
    let changes = sequence.windows(2).filter(|pair| pair[0] != pair[1]).count();
    word.len() >= 16
        && !sequence.contains(&None)
        && (0..kinds.len()).all(|kind| sequence.contains(&Some(kind)))
        && changes * 5 >= word.len() * 2
}

pub fn is_base64(c: char) -> bool {
    c.is_ascii_alphanumeric() || "+/=".contains(c)
}

/// Random bytes in base64 have more capitals than a path or a name has.
pub fn is_base64_key(value: &str) -> bool {
    value.len() >= 32
        && value.chars().all(is_base64)
        && value.contains(|c: char| c.is_ascii_lowercase())
        && value.bytes().filter(u8::is_ascii_uppercase).count() * 5 >= value.len()
}

/// Whether `value` is `USER:PASSWORD` in base64, as HTTP and Docker's settings have it.
pub fn is_encoded_login(value: &str) -> bool {
    value.len() >= 12
        && BASE64_STANDARD
            .decode(value)
            .is_ok_and(|login| login.contains(&b':') && login.iter().all(u8::is_ascii_graphic))
}

/// Splits a name in snake, kebab or camel case into words in lower case.
pub fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut follows_lowercase = false;
    for c in name.chars() {
        if follows_lowercase && c.is_ascii_uppercase() {
            spaced.push(' ');
        }
        follows_lowercase = c.is_ascii_lowercase();
        spaced.push(if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(String::from).collect()
}

fn ends_with_one_of(name: &str, endings: &[&str]) -> bool {
    let name = name.to_lowercase().replace(['-', '.', '_'], "");
    endings.iter().any(|ending| name.ends_with(ending))
}

fn is_one_of(value: &str, words: &[&str]) -> bool {
    words.iter().any(|word| value.eq_ignore_ascii_case(word))
}
