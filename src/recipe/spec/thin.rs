//! How far other GPUs' code is cut out of an image's libraries.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::keys::ThinKey;
use super::spanned::Spanned;
use crate::base::diagnostic::Diagnostic;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Thin {
    #[default]
    No,
    /// Every library is thinned, except those whose licence may forbid a change.
    Yes,
    All,
}

impl Thin {
    pub(super) fn evaluate(key: Option<&Spanned<ThinKey>>) -> Result<Self, Diagnostic> {
        let Some(key) = key else { return Ok(Self::No) };
        match &key.value {
            ThinKey::Switch(true) => Ok(Self::Yes),
            ThinKey::Switch(false) => Ok(Self::No),
            ThinKey::Word(word) => word
                .parse()
                .map_err(|hint: &str| key.error(format!("`thin` cannot be `{word}`")).hint(hint)),
        }
    }
}

impl FromStr for Thin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "false" => Ok(Self::No),
            "true" => Ok(Self::Yes),
            "all" => Ok(Self::All),
            _ => Err("write `true`, `false`, or `all` to change NVIDIA's own libraries too"),
        }
    }
}

impl fmt::Display for Thin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::No => "false",
            Self::Yes => "true",
            Self::All => "all",
        })
    }
}
