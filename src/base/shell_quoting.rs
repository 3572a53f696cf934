//! Quotes text for shell scripts.

/// The shell that runs a script or a test. It is bash where the image has it, since only bash lets
/// a failure inside a pipeline stop the script. Append a file, or `-c` and a script.
pub const STRICT_SHELL: &str =
    r#"$(if command -v bash >/dev/null; then echo "bash -e -o pipefail"; else echo "sh -e"; fi)"#;

/// Quotes one word in the only way that every shell reads literally, including Apptainer's own.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r#"'"'"'"#))
}

/// Quotes a word only if it has special characters, so that printed commands stay readable.
pub fn quote_if_needed(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=+,@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) { text.to_owned() } else { quote(text) }
}

/// Whether a shell can assign to `name`.
pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Joins words into a command that people can read and paste.
pub fn join_quoted(words: &[String]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| quote_if_needed(word)).collect();
    quoted.join(" ")
}
