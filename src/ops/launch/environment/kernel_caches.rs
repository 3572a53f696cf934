//! Points the caches of run-time compilers at the node's own disk.

use std::path::PathBuf;

use anyhow::Result;

use super::CACHE_VARIABLES;
use crate::ops::launch::bind::path_as_str;
use crate::ops::launch::{Bind, Container, RunnableImage, ranks};
use crate::recipe::spec::Site;
use crate::storage::scratch;
use crate::system::host;

impl Container {
    /// Moves the caches of run-time compilers to the node's disk, since ranks that share a home folder
    /// corrupt each other's caches there. Returns the folder that holds them all.
    pub fn add_caches(&mut self, image: &RunnableImage, site: &Site) -> Result<PathBuf> {
        let site_scratch =
            site.scratch.as_ref().and_then(|path| host::expand(path)).map(PathBuf::from);
        // `TMPDIR` is not used, because clusters often point it at a shared disk.
        let disk = site_scratch.filter(|path| path.is_dir()).unwrap_or("/tmp".into());
        let job = ranks::job_id().map_or("no-job".into(), |id| format!("job-{id}"));
        let caches =
            scratch::private_folder(&disk)?.join("caches").join(job).join(image.identity.short());
        for (variable, folder_name) in CACHE_VARIABLES {
            let folder = caches.join(folder_name);
            fs_err::create_dir_all(&folder)?;
            self.env.set_default(variable, path_as_str(&folder, &[])?);
        }
        self.binds.push(Bind::in_place(&caches));
        Ok(caches)
    }
}
