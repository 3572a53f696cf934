//! `init`: writes a new spec, or copies a file of the catalogue into the project.

mod catalogue_copy;
mod discover;
mod new_spec;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::Serialize;

pub use catalogue_copy::{copy_layer, copy_site};
pub use discover::{DependencyOptions, Discovery};
pub use new_spec::SpecParent;

use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
use crate::system::atomic_file;
use new_spec::{NewSpec, write_spec};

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
            let NewSpec { name, files, discovery } = write_spec(*name, start, targets, choice)?;
            Ok(InitResult { files, spec: Some((name, discovery)) })
        }
        InitRequest::CopyLayer(name) => Ok(InitResult { files: copy_layer(name)?, spec: None }),
        InitRequest::CopySite(name) => Ok(InitResult { files: copy_site(name)?, spec: None }),
    }
}

/// Writes all `files`, or none if one of them exists. Returns their paths.
pub fn write_all(files: BTreeMap<PathBuf, Vec<u8>>) -> Result<Vec<PathBuf>> {
    if let Some(path) = files.keys().find(|path| path.symlink_metadata().is_ok()) {
        bail!(
            Diagnostic::bad_input(format!("`{}` is there already", path.display()))
                .hint("edit it, or move it away first")
        );
    }
    for (path, bytes) in &files {
        atomic_file::write(path, bytes)?;
    }
    Ok(files.into_keys().collect())
}
