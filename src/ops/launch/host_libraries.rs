//! The host's MPI and fabric libraries, with all that they need and the image lacks.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use bstr::{BString, ByteSlice};

use super::{Bind, Container, Runnable};
use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::split;
use crate::base::shell_quoting::words;
use crate::image::Files;
use crate::ops::check::{COLLECTIVES, Loader, Object, Process, is_of_driver};
use crate::recipe::spec::Site;
use crate::storage::scratch::at;
use crate::system::host;

/// Where they lie in a container, each under the name by which it is asked for.
const FOLDER: &str = "/.imgbuild/lib";
/// These belong to the loader, and so are always the image's.
const GLIBC: [&str; 10] = [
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
    Vec::from_iter(folders.chain(host::text_variable("LD_LIBRARY_PATH"))).join(":")
}

pub fn uses_mpi(image: &Runnable, site: &Site) -> bool {
    site.mpi.libraries.first().is_some_and(|name| has(image, name))
}

fn has(image: &Runnable, name: &str) -> bool {
    image.files.find_named(&[name]).is_some()
}

/// What the site names and this image has a use for.
fn wanted<'a>(image: &Runnable, site: &'a Site) -> (Vec<&'a String>, &'a [String]) {
    let uses_mpi = uses_mpi(image, site);
    let mpi = site.mpi.libraries.iter().filter(|name| uses_mpi && has(image, name));
    let is_plugin = |name: &String| {
        site.fabric.plugin.as_ref() == Some(name) && image.files.find_named(&COLLECTIVES).is_some()
    };
    let fabric = site.fabric.libraries.iter().filter(|name| has(image, name) || is_plugin(name));
    let preloaded = if uses_mpi { &site.mpi.preload[..] } else { &[] };
    (site.libraries.iter().chain(mpi).chain(fabric).chain(preloaded).collect(), preloaded)
}

impl HostLibraries {
    pub fn find(image: &Runnable, site: &Site) -> Result<Self> {
        Self::walk(image, site, |name| Err(not_on_host(name, site).into()))
    }

    /// Tries those that this node has. A login node may lack them, or the modules that bring them.
    pub fn try_ahead(image: &Runnable, site: &Site) -> Result<()> {
        Self::walk(image, site, |_| Ok(())).map(drop)
    }

    fn walk(
        image: &Runnable,
        site: &Site,
        on_missing: impl Fn(&str) -> Result<()>,
    ) -> Result<Self> {
        let (wanted, preloaded) = wanted(image, site);
        let mut libraries = Self { bound: BTreeMap::new(), preloaded: preloaded.into() };
        if wanted.is_empty() {
            return Ok(libraries);
        }
        let machine = Files::of_host(search_path(site));
        let of_host = Loader::new(&machine);
        let of_image = Loader::new(&image.files);
        let mut process = Process::default();
        let mut pending = VecDeque::new();
        for name in wanted {
            let Some(object) = of_host.find(name.as_bytes()) else {
                on_missing(name)?;
                continue;
            };
            of_host.load(&mut process, object.clone(), |_| None);
            libraries.bound.insert(split(name.as_bytes()).1.into(), object.clone());
            pending.push_back(object);
        }

        while let Some(asker) = pending.pop_front() {
            for name in asker.linkage().needed.iter().filter(|name| !is_of_driver(name)) {
                let hosts = process.shared(name);
                let own = of_image.find(name);
                if GLIBC.iter().any(|it| name == it) {
                    require_glibc(&asker, name, own.as_deref(), &of_image)?;
                    continue;
                }
                let is_sites = site.host_libraries().any(|it| it == name);
                let will_do = |own: &Object| {
                    hosts.as_ref().is_none_or(|it| !is_sites && serves(own, it, name, &asker))
                };
                if libraries.bound.contains_key(name) || own.as_deref().is_some_and(will_do) {
                    continue;
                }
                let Some(hosts) = hosts else {
                    on_missing(&name.to_str_lossy())
                        .with_context(|| format!("`/{}` cannot be loaded", asker.path))?;
                    continue;
                };
                libraries.bound.insert(name.clone(), hosts.clone());
                pending.push_back(hosts);
            }
        }
        Ok(libraries)
    }

    pub fn add_to(&self, container: &mut Container) {
        for (name, object) in &self.bound {
            let source = at(Path::new("/"), &object.path);
            let target = at(Path::new(FOLDER), name);
            container.binds.push(Bind { source, target, is_read_only: true });
        }
        if !self.bound.is_empty() {
            container.env.prepend("LD_LIBRARY_PATH", FOLDER);
        }
        for name in self.preloaded.iter().rev() {
            container.env.prepend("LD_PRELOAD", &format!("{FOLDER}/{}", split(name.as_bytes()).1));
        }
    }
}

/// The versions that `asker` wants of `name`, and that `library` lacks.
fn lacking<'a>(
    library: &'a Object,
    name: &'a BString,
    asker: &'a Object,
) -> impl Iterator<Item = &'a BString> {
    let wanted = asker.linkage().needed_versions.values().filter(move |(file, _)| file == name);
    wanted.map(|(_, version)| version).filter(|it| !library.linkage().defined_versions.contains(it))
}

/// Whether the image's `own` library has all that `asker` takes from the host's. The image's other
/// programs were built against it, so it stays where it can.
fn serves(own: &Object, hosts: &Object, name: &BString, asker: &Object) -> bool {
    let mut taken = asker.linkage().imports.iter().filter(|it| hosts.linkage().exports(**it));
    lacking(own, name, asker).next().is_none() && taken.all(|it| own.linkage().exports(*it))
}

fn require_glibc(
    asker: &Object,
    name: &BString,
    own: Option<&Object>,
    image: &Loader<'_>,
) -> Result<()> {
    let need = match own {
        Some(own) => lacking(own, name, asker).max_by_key(|version| (version.len(), *version)),
        None => Some(name),
    };
    let Some(need) = need else { return Ok(()) };
    let has = image.glibc().map_or("no glibc".into(), |minor| format!("glibc 2.{minor}"));
    bail!(
        Diagnostic::failure(format!(
            "the host's `/{}` needs {need}, and the image has {has}",
            asker.path
        ))
        .hint("build the image on a newer base")
    )
}

pub fn remedy_for_missing(site: &Site) -> String {
    let load = (!site.modules.is_empty())
        .then(|| format!("run `module load {}`, or ", words(&site.modules)));
    load.unwrap_or_default() + "add its folder to `library_path` in the site's profile"
}

fn not_on_host(name: &str, site: &Site) -> Diagnostic {
    Diagnostic::failure(format!("this machine has no `{name}`, which the site `{}` needs", site.name))
        .hint(remedy_for_missing(site))
        .hint("to run with the image's own libraries, and with no fast network, give `--site workstation`")
}
