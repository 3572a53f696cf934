//! `init`: writes a new spec, or copies a file of the catalogue into the project.

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use super::{DependencyOptions, Discovery, NewSpec, SpecParent, copy_layer, copy_site, write_spec};
use crate::base::target::Target;

pub enum InitRequest<'a> {
    Spec {
        /// The default is the folder's name.
        name: Option<&'a str>,
        start: SpecParent<'a>,
        targets: Vec<Target>,
        choice: DependencyOptions<'a>,
    },
    CopyLayer(&'a str),
    CopySite(&'a str),
}

#[derive(Serialize)]
pub struct InitResult {
    /// The files that were written.
    pub files: Vec<PathBuf>,
    /// The new spec's name, and what was found in the folder for it.
    #[serde(skip)]
    pub spec: Option<(String, Discovery)>,
}

pub fn init(request: &InitRequest<'_>) -> Result<InitResult> {
    match request {
        InitRequest::Spec { name, start, targets, choice } => {
            let NewSpec { name, files, discovery: found } =
                write_spec(*name, start, targets, choice)?;
            Ok(InitResult { files, spec: Some((name, found)) })
        }
        InitRequest::CopyLayer(name) => Ok(InitResult { files: copy_layer(name)?, spec: None }),
        InitRequest::CopySite(name) => Ok(InitResult { files: copy_site(name)?, spec: None }),
    }
}
