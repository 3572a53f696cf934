//! Where an image is: in a file, or wherever a reference points.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::format::oci::{Image, LocalFormat, Manifest, Reference, index, layout};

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

/// Reads the manifest and the config of a layout that holds one image. That needs no store.
pub fn read_layout(path: &Path) -> Result<Image> {
    let [entry] = &index::parse(&fs_err::read(path.join(layout::INDEX))?)?[..] else {
        bail!("it holds several images")
    };
    let manifest = fs_err::read(path.join(layout::blob(index::digest(entry)?)))?;
    let config = fs_err::read(path.join(layout::blob(Manifest::parse(&manifest)?.config.digest)))?;
    Image::parse(manifest, config)
}
