//! The exit status: 0 for success, 1 for a failure, and 2 for bad input.

use std::process::ExitCode;

use crate::base::diagnostic::{Diagnostic, ErrorCategory};

/// For a command that has run to its end, and whose result is a verdict.
pub fn from_verdict(passed: bool) -> ExitCode {
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub fn from_error(error: &anyhow::Error) -> ExitCode {
    match error.downcast_ref::<Diagnostic>().map(|diagnostic| diagnostic.category) {
        Some(ErrorCategory::BadInput) => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}
