//! Where specs, layers and locks are found: the user's project first, then the embedded catalogue.

mod carried_files;
mod find_site;
mod find_spec;

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use include_dir::{Dir, DirEntry, include_dir};

pub use find_spec::FoundSpec;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::recipe::lock::Lock;
use crate::recipe::spec::{File, Location, Recipe, RecipeFinder, Site, Text};
use crate::system::host;

static CATALOGUE: Dir<'_> = Dir::new(
    "",
    &[
        DirEntry::Dir(include_dir!("$CARGO_MANIFEST_DIR/layers")),
        DirEntry::Dir(include_dir!("$CARGO_MANIFEST_DIR/specs")),
    ],
);

/// The file or folder at a path of the catalogue, such as `layers/debian-13.toml`.
pub fn catalogue_entry(path: &Path) -> Option<&'static DirEntry<'static>> {
    let (entry, rest) = (CATALOGUE.entries().iter().zip([LAYERS, SPECS]))
        .find_map(|(entry, folder)| Some((entry, path.strip_prefix(folder).ok()?)))?;
    if rest.as_os_str().is_empty() { Some(entry) } else { entry.as_dir()?.get_entry(rest) }
}

pub const LAYERS: &str = "layers";
pub const SPECS: &str = "specs";
pub const SITES: &str = "specs/sites";
const MAX_FILE_SIZE: u64 = 64 << 20;

/// A file's content, or `None` if it is not there.
pub fn read(location: &Location) -> Result<Option<Vec<u8>>> {
    Ok(match location {
        Location::Disk(path) => read_from_disk(path)?,
        Location::Catalogue(path) => {
            catalogue_entry(path).and_then(DirEntry::as_file).map(|file| file.contents().to_vec())
        }
    })
}

fn read_from_disk(path: &Path) -> Result<Option<Vec<u8>>> {
    let file = match fs_err::File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let mut bytes = Vec::new();
    let size = file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)?;
    ensure!(
        size as u64 <= MAX_FILE_SIZE,
        Diagnostic::bad_input(format!(
            "`{}` is larger than {} MiB, which no recipe or lock is",
            path.display(),
            MAX_FILE_SIZE >> 20
        ))
        .hint("check that this is the file that you mean; data belongs in a source")
    );
    Ok(Some(bytes))
}

fn read_text_file(location: Location) -> Result<Option<File>> {
    let Some(bytes) = read(&location)? else { return Ok(None) };
    Ok(Some(File::new(location, &bytes)?))
}

pub fn read_lock(location: Location) -> Result<Option<Lock>> {
    let Some(file) = read_text_file(location)? else { return Ok(None) };
    Ok(Some(Lock::parse(&file)?))
}

/// A folder with `specs/` and `layers/`, either of which may be missing.
#[derive(Clone)]
pub struct Project(PathBuf);

/// The path at which a bundle stores a `path` source that lies outside `layers/` and `specs/`.
pub fn bundled_source_path(digest: Digest, path: &str) -> PathBuf {
    Path::new("sources")
        .join(digest.hex())
        .join(Path::new(path).file_name().unwrap_or("root".as_ref()))
}

impl Project {
    pub fn current() -> Self {
        Self::containing(Path::new(""))
    }

    /// The project of `folder`: its parent if it is a `specs/` or `layers/` folder, or else itself.
    fn containing(folder: &Path) -> Self {
        let is_recipe_folder = |folder: &Path| folder.ends_with(SPECS) || folder.ends_with(LAYERS);
        if is_recipe_folder(folder) {
            Self(folder.with_file_name(""))
        } else if Path::new(".")
            .join(folder)
            .canonicalize()
            .is_ok_and(|folder| is_recipe_folder(&folder))
        {
            Self(folder.join(".."))
        } else {
            Self(folder.into())
        }
    }

    pub fn locate(&self, folder: &str, name: &str) -> Option<Location> {
        let path = Path::new(folder).join(format!("{name}.toml"));
        if self.0.join(&path).is_file() {
            return Some(Location::Disk(self.0.join(path)));
        }
        catalogue_entry(&path).map(|_| Location::Catalogue(path))
    }

    pub fn recipe(&self, folder: &str, name: &str) -> Result<Option<File>> {
        self.locate(folder, name).map_or(Ok(None), read_text_file)
    }

    /// Says what is wrong with each of the project's layers that cannot be read. imgbuild passes over
    /// such a layer when it looks for one that provides a name or builds a package.
    pub fn unreadable_layers(&self) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        for name in self.names(LAYERS)? {
            let Some(location @ Location::Disk(_)) = self.locate(LAYERS, &name) else { continue };
            let parse =
                |file: Option<File>| Ok(file.as_ref().map(Recipe::parse_layer).transpose()?);
            if let Err(error) = read_text_file(location.clone()).and_then(parse) {
                problems.push(format!(
                    "`{location}` cannot be read, and so is not considered: {error:#}"
                ));
            }
        }
        Ok(problems)
    }

    /// Lists the recipes in `folder`, from both the project and the catalogue.
    pub fn names(&self, folder: &str) -> Result<BTreeSet<String>> {
        let embedded = catalogue_entry(Path::new(folder)).map_or(&[][..], DirEntry::children);
        let files = host::list(&self.0.join(folder))?.into_iter().map(PathBuf::from);
        let files =
            files.chain(embedded.iter().filter_map(|entry| Some(entry.path().file_name()?.into())));
        let names = files.filter_map(|file| Some(file.to_str()?.strip_suffix(".toml")?.to_owned()));
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    }
}

pub fn is_path(spec: &str) -> bool {
    spec.contains('/') || Path::new(spec).extension().is_some_and(|extension| extension == "toml")
}

impl RecipeFinder for Project {
    fn layer(&self, name: &str) -> Result<Option<File>> {
        self.recipe(LAYERS, name)
    }

    fn layer_names(&self) -> Result<Vec<String>> {
        Ok(self.names(LAYERS)?.into_iter().collect())
    }

    /// A spec may extend the catalogue's spec of its own name.
    fn parent(&self, extends: &Text) -> Result<File> {
        let in_catalogue = Location::Catalogue(Path::new(SPECS).join(format!("{extends}.toml")));
        let location = match self.locate(SPECS, extends) {
            _ if is_path(extends) => extends.locate(&extends.value),
            Some(location) if self.relative(&location) != self.relative(extends.file()) => location,
            _ => in_catalogue,
        };
        match self.read_file(location)? {
            Some(file) => Ok(file),
            None => {
                bail!(Diagnostic::unknown("spec", extends, self.names(SPECS)?).at(&extends.place()))
            }
        }
    }

    fn site(&self, site: &Text) -> Result<Site> {
        match self.read_site(site, site.locate(&site.value))? {
            Some(site) => Ok(site),
            None => bail!(Diagnostic::unknown("site", site, self.names(SITES)?).at(&site.place())),
        }
    }

    fn file(&self, location: &Location) -> Result<Option<File>> {
        self.read_file(location.clone())
    }

    fn has_file(&self, location: &Location) -> bool {
        match location {
            Location::Disk(_) => self.stored_at(location).is_ok_and(|file| file.path().is_file()),
            Location::Catalogue(path) => {
                catalogue_entry(path).and_then(DirEntry::as_file).is_some()
            }
        }
    }

    fn list(&self, folder: &Location) -> Result<Vec<String>> {
        let folder = folder.absolute()?;
        let names = host::list(&folder)?.into_iter().filter(|name| folder.join(name).is_dir());
        Ok(names.filter_map(|name| name.into_string().ok()).collect())
    }

    fn root(&self) -> Location {
        Location::Disk(self.0.clone())
    }

    /// The catalogue counts as a part of the project.
    fn relative(&self, location: &Location) -> Option<PathBuf> {
        match location {
            Location::Catalogue(path) => Some(path.clone()),
            Location::Disk(_) => {
                let path = location.absolute().ok()?;
                let root = self.root().absolute().ok()?;
                Some(path.strip_prefix(root).ok()?.into())
            }
        }
    }
}
