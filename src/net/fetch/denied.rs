//! The error for a request that a server refuses to this user.

use std::fmt;

use reqwest::StatusCode;

use crate::base::diagnostic::Diagnostic;

/// The server answered 401 or 403.
#[derive(Debug)]
pub struct Denied(pub(super) StatusCode);

impl Denied {
    /// Object stores also answer 403 for a file that they do not have.
    pub fn may_mean_missing(&self) -> bool {
        self.0 == StatusCode::FORBIDDEN
    }

    /// Says what was refused, and where its login belongs.
    pub fn diagnostic(message: String) -> Diagnostic {
        Diagnostic::failure(message)
            .hint("put a valid login in `~/.netrc`, or in a `[mirrors]` entry of config.toml")
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the server answered {}", self.0)
    }
}

impl std::error::Error for Denied {}
