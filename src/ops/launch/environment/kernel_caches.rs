//! Points the caches of run-time compilers at the node's own disk, and removes those of ended jobs.

use std::cell::LazyCell;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use bstr::ByteSlice;

use super::CACHE_VARIABLES;
use crate::base::event::{Event, Observer};
use crate::ops::launch::bind::path_as_str;
use crate::ops::launch::{Bind, Container, RunnableImage};
use crate::recipe::spec::Site;
use crate::storage::scratch;
use crate::system::atomic_file::{NODE_SEPARATOR, node_suffix};
use crate::system::host;

/// The jobs of a PBS array share their number, so the whole id is used.
const JOB_VARIABLES: [&str; 2] = ["SLURM_JOB_ID", "PBS_JOBID"];
const JOB_PREFIX: &str = "job-";
/// A folder has this prefix while it is being removed.
const ENDED_PREFIX: &str = "ended-";
/// How long a folder stays unused if no job's end tells when it can go.
const MAX_IDLE_TIME: Duration = Duration::from_hours(30 * 24);

impl Container {
    /// Moves the caches of run-time compilers to the node's disk, since ranks that share a home folder
    /// corrupt each other's caches there. Returns the folder that holds them all.
    pub fn add_caches(&mut self, image: &RunnableImage, site: &Site) -> Result<PathBuf> {
        let image = image.identity.short();
        let name = match JOB_VARIABLES.into_iter().find_map(host::text_variable) {
            Some(id) => format!("{JOB_PREFIX}{}", id.replace('/', "_")),
            None => format!("image-{image}"),
        };
        let folder = all_caches(site)?.join(name);
        fs_err::create_dir_all(&folder)?;
        fs_err::File::create(folder.join(marker()))?.file().set_modified(host::now())?;
        let caches = folder.join(image);
        for (variable, folder_name) in CACHE_VARIABLES {
            let folder = caches.join(folder_name);
            fs_err::create_dir_all(&folder)?;
            self.env.set_default(variable, path_as_str(&folder, &[])?);
        }
        self.binds.push(Bind::in_place(&caches));
        Ok(caches)
    }
}

/// The script that `job` writes spells this path too.
fn all_caches(site: &Site) -> Result<PathBuf> {
    let site_scratch = site.scratch.as_ref().and_then(|path| host::expand(path)).map(PathBuf::from);
    // `TMPDIR` is not used, because clusters often point it at a shared disk.
    let disk = site_scratch.filter(|path| path.is_dir()).unwrap_or("/tmp".into());
    Ok(scratch::private_folder(&disk)?.join("caches"))
}

/// The name of the file that says where, and when last, a folder was used. A process can see the folder's
/// users only if it is on their node and in their PID namespace.
fn marker() -> String {
    let namespace = Path::new("/proc/self/ns/pid").metadata().map_or(0, |file| file.ino());
    format!("{}-{namespace}", node_suffix())
}

/// A script of `job` removes its own caches. This removes what other scripts and killed jobs have left,
/// since `run` becomes the runtime and is not there when its own job ends.
pub fn remove_unused_caches(site: &Site, observer: &dyn Observer) -> Result<()> {
    let all = all_caches(site)?;
    let environments = LazyCell::new(process_environments);
    for name in host::list(&all)? {
        let name = name.to_string_lossy();
        let folder = all.join(&*name);
        let mut signs_of_use = vec![format!("{}/", folder.display())];
        let job = name.strip_prefix(JOB_PREFIX);
        if let Some(id) = job {
            signs_of_use.extend(JOB_VARIABLES.map(|variable| format!("{variable}={id}\0")));
        }
        let is_in_use = || {
            let all = environments.as_deref();
            all.is_none_or(|all| signs_of_use.iter().any(|sign| all.contains_str(sign)))
        };
        let removed = if name.starts_with(ENDED_PREFIX) {
            fs_err::remove_dir_all(&folder)
        } else if (job.is_some() && is_only_used_here(&folder) || is_idle(&folder)) && !is_in_use()
        {
            // A step that starts meanwhile gets a new folder, and not one that is half removed.
            let ended = all.join(format!("{ENDED_PREFIX}{}-{name}", std::process::id()));
            fs_err::rename(&folder, &ended).and_then(|()| fs_err::remove_dir_all(&ended))
        } else {
            continue;
        };
        if let Some(error) = removed.err().filter(|error| error.kind() != ErrorKind::NotFound) {
            observer.notify(Event::Warning(&error.to_string()));
        }
    }
    Ok(())
}

fn markers(folder: &Path) -> io::Result<Vec<String>> {
    let names = host::list(folder)?.into_iter().map(|name| name.to_string_lossy().into_owned());
    Ok(names.filter(|name| name.starts_with(NODE_SEPARATOR)).collect())
}

fn is_only_used_here(folder: &Path) -> bool {
    markers(folder).is_ok_and(|markers| markers == [marker()])
}

fn is_idle(folder: &Path) -> bool {
    let is_old = |path: &Path| host::age(path).is_some_and(|age| age > MAX_IDLE_TIME);
    is_old(folder)
        && markers(folder).is_ok_and(|names| names.iter().all(|name| is_old(&folder.join(name))))
}

/// The environments of all processes that this user may look at, or `None` if there is no `/proc`.
fn process_environments() -> Option<Vec<u8>> {
    let all = Path::new("/proc");
    let processes = host::list(all).ok().filter(|names| !names.is_empty())?;
    let read = |process| std::fs::read(all.join(process).join("environ")).ok();
    Some(processes.iter().filter_map(read).flatten().collect())
}
