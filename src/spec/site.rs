//! A site: what imgbuild knows of a machine that images run on.

use serde::Deserialize;

use super::text::{File, Text};
use crate::diagnostic::Diagnostic;
use crate::target::Target;

pub struct Site {
    pub description: String,
    pub target: Target,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    #[serde(default)]
    description: String,
    gpu: Text,
}

impl Site {
    pub fn parse(file: &File) -> Result<Self, Diagnostic> {
        let Keys { description, gpu } = file.parse()?;
        Ok(Self {
            description,
            target: gpu.parse().map_err(|error: Diagnostic| error.at(&gpu.place()))?,
        })
    }
}
