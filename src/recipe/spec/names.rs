//! Checks the names that a recipe gives to variables, layers, sources and repositories.

use super::spanned::Text;
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::is_identifier;

/// Checks that a shell can assign to `name`.
pub fn identifier(name: &Text) -> Result<String, Diagnostic> {
    if is_identifier(name) {
        return Ok(name.value.clone());
    }
    Err(name
        .error(format!("`{name}` cannot name a variable"))
        .hint("use letters, digits and `_`, and no digit first"))
}

/// Checks that `name` is safe as one component of a path.
pub fn plain_name(name: &Text) -> Result<String, Diagnostic> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_plain) {
        return Ok(name.value.clone());
    }
    Err(name
        .error(format!("`{name}` is not a valid name"))
        .hint("start with a letter or a digit, and go on with those or `-_.+`"))
}
