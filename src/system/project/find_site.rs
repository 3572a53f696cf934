//! Finds a site's profile by its name or path.

use anyhow::{Context, Result};

use super::{Project, SITES, is_path};
use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::{Location, Site};

impl Project {
    /// Reads the site that `wanted` names, by its name or by a path.
    pub fn site(&self, wanted: &str) -> Result<Site> {
        self.read_site(wanted, Location::Disk(wanted.into()))?.with_context(|| {
            Diagnostic::unknown("site", wanted, self.names(SITES).unwrap_or_default())
        })
    }

    pub(super) fn read_site(&self, wanted: &str, as_path: Location) -> Result<Option<Site>> {
        let file =
            if is_path(wanted) { self.read_file(as_path)? } else { self.recipe(SITES, wanted)? };
        let name = wanted.rsplit('/').next().unwrap_or_default().trim_end_matches(".toml");
        Ok(file.map(|file| Site::parse(name, &file)).transpose()?)
    }
}
