//! Finds the host's MPI and fabric libraries, and those of their dependencies that the image lacks.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use bstr::{BString, ByteSlice};

use super::{Bind, Container, RunnableImage};
use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::split;
use crate::base::shell_quoting::join_quoted;
use crate::image::Files;
use crate::ops::check::{COLLECTIVE_LIBRARIES, Loader, Object, Process, is_driver_library};
use crate::recipe::spec::Site;
use crate::storage::scratch::path_in;
use crate::system::host;

/// The libraries are bound into this folder, each under the name by which it is needed.
const CONTAINER_FOLDER: &str = "/.imgbuild/lib";
/// These libraries must match the loader, so they always come from the image.
const GLIBC_LIBRARIES: [&str; 10] = [
    "ld-linux-x86-64.so.2",
    "libanl.so.1",
    "libc.so.6",
    "libdl.so.2",
    "libm.so.6",
    "libmvec.so.1",
    "libpthread.so.0",
    "libresolv.so.2",
    "librt.so.1",
    "libutil.so.1",
];

pub struct HostLibraries {
    bound: BTreeMap<BString, Rc<Object>>,
    preloaded: Vec<String>,
}

/// The `LD_LIBRARY_PATH` by which a site's libraries are found.
pub fn search_path(site: &Site) -> String {
    let folders = site.library_path.iter().filter_map(|folder| host::expand(folder));
    let folders: Vec<_> = folders.chain(host::text_variable("LD_LIBRARY_PATH")).collect();
    folders.join(":")
}

pub fn uses_mpi(image: &RunnableImage, site: &Site) -> bool {
    site.mpi.libraries.first().is_some_and(|name| has_library(image, name))
}

fn has_library(image: &RunnableImage, name: &str) -> bool {
    image.files.find_by_name_prefix(&[name]).is_some()
}

/// Returns the site's libraries that this image has a use for, and those among them to preload.
fn wanted_libraries<'a>(image: &RunnableImage, site: &'a Site) -> (Vec<&'a String>, &'a [String]) {
    let uses_mpi = uses_mpi(image, site);
    let mpi = site.mpi.libraries.iter().filter(|name| uses_mpi && has_library(image, name));
    let is_needed_plugin = |name: &String| {
        site.fabric.plugin.as_ref() == Some(name)
            && image.files.find_by_name_prefix(&COLLECTIVE_LIBRARIES).is_some()
    };
    let fabric = site
        .fabric
        .libraries
        .iter()
        .filter(|name| has_library(image, name) || is_needed_plugin(name));
    let preloaded = if uses_mpi { &site.mpi.preload[..] } else { &[] };
    (site.libraries.iter().chain(mpi).chain(fabric).chain(preloaded).collect(), preloaded)
}

impl HostLibraries {
    pub fn find(image: &RunnableImage, site: &Site) -> Result<Self> {
        Self::resolve(image, site, |name| Err(not_on_host(name, site).into()))
    }

    /// Checks the libraries that this node has. A login node may lack them, or the modules that bring them.
    pub fn check_present(image: &RunnableImage, site: &Site) -> Result<()> {
        Self::resolve(image, site, |_| Ok(()))?;
        Ok(())
    }

    fn resolve(
        image: &RunnableImage,
        site: &Site,
        on_missing: impl Fn(&str) -> Result<()>,
    ) -> Result<Self> {
        let (wanted, preloaded) = wanted_libraries(image, site);
        let mut libraries = Self { bound: BTreeMap::new(), preloaded: preloaded.into() };
        if wanted.is_empty() {
            return Ok(libraries);
        }
        let host_files = Files::from_host(search_path(site));
        let host_loader = Loader::new(&host_files);
        let image_loader = Loader::new(&image.files);
        let mut process = Process::default();
        let mut pending = VecDeque::new();
        for name in wanted {
            let Some(object) = host_loader.find(name.as_bytes()) else {
                on_missing(name)?;
                continue;
            };
            host_loader.load(&mut process, object.clone(), |_| None);
            let (_, file_name) = split(name.as_bytes());
            libraries.bound.insert(file_name.into(), object.clone());
            pending.push_back(object);
        }

        while let Some(user) = pending.pop_front() {
            for name in user.linkage().needed.iter().filter(|name| !is_driver_library(name)) {
                let on_host = process.library(name);
                let in_image = image_loader.find(name);
                if GLIBC_LIBRARIES.iter().any(|library| name == library) {
                    require_glibc(&user, name, in_image.as_deref(), &image_loader)?;
                    continue;
                }
                if libraries.bound.contains_key(name) {
                    continue;
                }
                // The image's other programs were built against its own copy, so that stays where it can.
                let is_named_by_site = site.host_libraries().any(|library| library == name);
                match (&in_image, on_host) {
                    (Some(_), None) => {}
                    (Some(in_image), Some(on_host))
                        if !is_named_by_site && can_replace(in_image, on_host, name, &user) => {}
                    (_, Some(on_host)) => {
                        libraries.bound.insert(name.clone(), on_host.clone());
                        pending.push_back(on_host.clone());
                    }
                    (None, None) => on_missing(&name.to_str_lossy())
                        .with_context(|| format!("`/{}` cannot be loaded", user.path))?,
                }
            }
        }
        Ok(libraries)
    }

    pub fn add_to(&self, container: &mut Container) {
        for (name, object) in &self.bound {
            let source = path_in(Path::new("/"), &object.path);
            let target = path_in(Path::new(CONTAINER_FOLDER), name);
            container.binds.push(Bind { source, target, is_read_only: true });
        }
        if !self.bound.is_empty() {
            container.env.prepend("LD_LIBRARY_PATH", CONTAINER_FOLDER);
        }
        for name in self.preloaded.iter().rev() {
            let (_, file_name) = split(name.as_bytes());
            container.env.prepend("LD_PRELOAD", &format!("{CONTAINER_FOLDER}/{file_name}"));
        }
    }
}

/// The symbol versions that `user` needs of the library called `name`, and that `library` lacks.
fn missing_versions<'a>(
    library: &'a Object,
    name: &'a BString,
    user: &'a Object,
) -> impl Iterator<Item = &'a BString> {
    user.linkage()
        .needed_versions
        .values()
        .filter(move |(file, version)| {
            file == name && !library.linkage().defined_versions.contains(version)
        })
        .map(|(_, version)| version)
}

/// Whether the image's copy of a library has all that `user` takes from the host's copy.
fn can_replace(in_image: &Object, on_host: &Object, name: &BString, user: &Object) -> bool {
    let mut used =
        user.linkage().imports.iter().filter(|import| on_host.linkage().exports(**import));
    missing_versions(in_image, name, user).next().is_none()
        && used.all(|import| in_image.linkage().exports(*import))
}

/// Fails if the image's part of glibc called `name` is missing, or too old for the host's library `user`.
fn require_glibc(
    user: &Object,
    name: &BString,
    in_image: Option<&Object>,
    image_loader: &Loader<'_>,
) -> Result<()> {
    let need = match in_image {
        Some(library) => {
            missing_versions(library, name, user).max_by_key(|version| (version.len(), *version))
        }
        None => Some(name),
    };
    let Some(need) = need else { return Ok(()) };
    let has =
        image_loader.glibc_minor().map_or("no glibc".into(), |minor| format!("glibc 2.{minor}"));
    bail!(
        Diagnostic::failure(format!(
            "the host's `/{}` needs {need}, and the image has {has}",
            user.path
        ))
        .hint("build the image on a newer base")
    )
}

pub fn missing_library_remedy(site: &Site) -> String {
    let edit_profile = "add its folder to `library_path` in the site's profile";
    if site.modules.is_empty() {
        edit_profile.into()
    } else {
        format!("run `module load {}`, or {edit_profile}", join_quoted(&site.modules))
    }
}

fn not_on_host(name: &str, site: &Site) -> Diagnostic {
    Diagnostic::failure(format!("this machine has no `{name}`, which the site `{}` needs", site.name))
        .hint(missing_library_remedy(site))
        .hint("to run with the image's own libraries, and with no fast network, give `--site workstation`")
}
