//! Finds the credentials that scripts, command lines and files of settings assign to names.

use super::values::{is_placeholder, is_secret, looks_generated, words_of};

const QUOTES: [char; 2] = ['"', '\''];
/// An option with one of these words chooses a feature, as in `--with-libsecret=system`.
const FEATURE_WORDS: [&str; 6] = ["disable", "dwith", "enable", "use", "with", "without"];

/// A name and the word after it.
struct Pair<'a> {
    name: &'a str,
    /// What lies between the two, such as `=`, `": "` or a space.
    separator: &'a str,
    value: &'a str,
}

impl Pair<'_> {
    fn is_assignment(&self) -> bool {
        matches!(self.separator.trim_matches(|c| c != '=' && c != ':'), "=" | ":")
    }

    fn has_generated_secret(&self) -> bool {
        let is_option = self.name.starts_with("--") && !self.separator.contains('\n');
        looks_generated(self.value)
            && (self.name == "login" && self.separator == " "
                || (self.is_assignment() || is_option) && is_secret(self.name, self.value))
    }
}

fn pairs(text: &str) -> impl Iterator<Item = Pair<'_>> {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_in_separator = |c: char| QUOTES.contains(&c) || " \t=:\\".contains(c);
    let ends_value = |c: char| c.is_whitespace() || QUOTES.contains(&c) || "\\`;,&|)".contains(c);
    text.split(move |c| !is_in_name(c)).filter(|name| !name.is_empty()).filter_map(move |name| {
        let rest = &text[super::span_in(text, name).end..];
        let (separator, rest) = rest.split_at(rest.find(|c| !is_in_separator(c))?);
        let value = (!separator.is_empty()).then(|| rest.split(ends_value).next())??;
        Some(Pair { name, separator, value })
    })
}

/// Whether any kind of text, such as a comment or code, gives a credential's name a value that no
/// person would have chosen.
pub fn are_assigned_in(text: &str) -> bool {
    pairs(text).any(|pair| pair.has_generated_secret())
}

/// Whether a script or a command line sets a variable or an option to a credential.
pub fn are_in_command(command: &str) -> bool {
    pairs(command).any(|pair| {
        let Pair { name, separator, value } = pair;
        let is_for_shell = name.starts_with("--") || !name.contains(char::is_lowercase);
        pair.has_generated_secret()
            || is_for_shell
                && matches!(separator, "=" | "=\"" | "='" | "=\\\"")
                && (separator == "='" || !is_placeholder(value) && !value.contains('$'))
                && !value.trim_end_matches('=').contains('=')
                && !words_of(name).iter().any(|word| FEATURE_WORDS.contains(&word.as_str()))
                && is_secret(name, value)
    })
}

/// Whether a file of settings, in TOML, JSON, YAML, INI or the form of `.env`, holds a credential.
pub fn are_in_settings(text: &str) -> bool {
    super::are_in(text)
        || text.contains(super::PRIVATE_KEY_MARK)
        || text.lines().any(|line| {
            let is_comment = line.trim_start().starts_with(['#', ';']);
            pairs(line).any(|pair| {
                // In `password = "" # a comment`, the word after the name is not its value.
                let is_empty = ["\"\"", "''"].iter().any(|empty| pair.separator.contains(empty))
                    || pair.separator.ends_with(' ') && pair.value.starts_with('#')
                    || matches!(pair.value, "null" | "{" | "[");
                pair.has_generated_secret()
                    || !is_comment
                        && !is_empty
                        && pair.is_assignment()
                        && is_secret(pair.name, pair.value)
            })
        })
}
