//! What a user means by an `IMAGE` argument: a path, a reference, or the name of a spec that was made.

use std::path::Path;
use std::str::FromStr;

use anyhow::Result;

use super::location::{Location, is_layout};
use super::outputs::{Format, Outputs};
use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;

pub enum NameOrLocation {
    /// The name under which `make` wrote the image.
    Name(String),
    Location(Location),
}

impl FromStr for NameOrLocation {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let path = Path::new(text);
        let has_image_ending =
            path.extension().is_some_and(|ending| ending == "sif" || ending == "oci");
        if path.is_file() || is_layout(path) {
            Ok(Self::Location(Location::from_path(path)))
        } else if text.contains(':') {
            Ok(Self::Location(Location::Reference(text.parse()?)))
        } else if text.contains('/') || has_image_ending {
            Err(Diagnostic::bad_input(format!("there is no image at `{text}`")).hint(
                "name a .sif file, an OCI layout, a spec, or a reference such as \
                 `docker://REGISTRY/NAME`",
            ))
        } else {
            Ok(Self::Name(text.into()))
        }
    }
}

impl NameOrLocation {
    /// The one image that is meant. A name is looked up in the folder `out`.
    pub fn locate(
        &self,
        out: &Path,
        target: Option<&Target>,
        formats: &[Format],
    ) -> Result<Location> {
        match self {
            Self::Name(name) => Outputs { folder: out, name }.find_one(target, formats),
            Self::Location(location) => Ok(location.clone()),
        }
    }
}
