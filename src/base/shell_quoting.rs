//! Putting text into shell scripts so that it stays text.

/// The shell that runs a script or a test: bash where the image has it, since only bash lets a
/// failure inside a pipeline stop the script. Followed by a file, or by `-c` and a script.
pub const STRICT_SHELL: &str =
    r#"$(if command -v bash >/dev/null; then echo "bash -e -o pipefail"; else echo "sh -e"; fi)"#;

/// One word, in the only quoting that every shell reads literally, Apptainer's own included.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r#"'"'"'"#))
}

/// One word of a command for people to read and paste.
pub fn quote_if_needed(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=+,@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) { text.to_owned() } else { quote(text) }
}

/// Whether a shell can assign to `name`.
pub fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// A command for people to read and paste.
pub fn words(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(|word| quote_if_needed(word))).join(" ")
}
