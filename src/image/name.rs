//! What a user means by an `IMAGE` argument: a path, a reference, or the name of a spec that was made.

use std::path::Path;
use std::str::FromStr;

use anyhow::Result;

use super::location::{Location, is_layout};
use super::named_spec::is_spec_name;
use super::outputs::{Format, Outputs};
use crate::base::diagnostic::Diagnostic;
use crate::base::event::Observer;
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
        // A file of a spec's name, such as the project's own program, is reached as `./NAME`.
        if is_spec_name(text) {
            Ok(Self::Name(text.into()))
        } else if path.is_file() || is_layout(path) {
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
    /// Like [`str::parse`], but a name that is recorded in the folder `out` also comes before a file.
    pub fn parse_in(text: &str, out: &Path) -> Result<Self, Diagnostic> {
        if !text.contains('/') && (Outputs { folder: out, name: text }).has_record() {
            return Ok(Self::Name(text.into()));
        }
        text.parse()
    }

    /// The one image that is meant. A name is looked up in the folder `out`.
    pub fn locate(
        &self,
        out: &Path,
        target: Option<&Target>,
        formats: &[Format],
        observer: &dyn Observer,
    ) -> Result<Location> {
        match self {
            Self::Name(name) => Outputs { folder: out, name }.find_one(target, formats, observer),
            Self::Location(location) => Ok(location.clone()),
        }
    }
}
