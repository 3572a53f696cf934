//! Where an image is: in a file, or wherever a reference points.

use std::path::{Path, PathBuf};

use crate::format::oci::{LocalFormat, Reference, layout};

#[derive(Clone)]
pub enum Location {
    /// A SIF or a squashfs.
    File(PathBuf),
    Reference(Reference),
}

impl Location {
    /// A folder is taken as an OCI layout.
    pub fn from_path(path: &Path) -> Self {
        if path.is_dir() {
            Self::Reference(Reference::Local {
                form: LocalFormat::Layout,
                path: path.into(),
                tag: None,
            })
        } else {
            Self::File(path.into())
        }
    }
}

pub fn is_layout(path: &Path) -> bool {
    path.join(layout::MARKER).is_file()
}
