//! Which files an image carries with its recipes, and at which paths. A recipe may lie outside the
//! project, such as a spec that is extended.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use super::{LAYERS, Project, SPECS};
use crate::recipe::spec::{File, Location, RecipeFinder, Source};

/// The folder of a carried project that has the files from outside it.
const FOLDER: &str = "outside-project";

impl Project {
    /// The path of the file at `location` in the project that an image carries. It follows from what
    /// the recipes say, and so is the same wherever the project lies.
    pub fn carried_path(&self, location: &Location) -> Result<PathBuf> {
        if let Some(path) = self.relative(location) {
            return Ok(path);
        }
        let absolute = location.absolute()?;
        let is_from_root = self.0.is_absolute() && location.path().starts_with(&self.0);
        let path = if location.path().is_absolute() && !is_from_root {
            absolute
        } else {
            pathdiff::diff_paths(&absolute, self.root().absolute()?).unwrap_or(absolute)
        };
        let names = path.components().map(|component| match component {
            Component::RootDir => "root".as_ref(),
            Component::ParentDir => "up".as_ref(),
            name => name.as_os_str(),
        });
        Ok(Path::new(FOLDER).join(names.collect::<PathBuf>()))
    }

    /// The carried path of a key or a source, if it really lies among the recipes. A link there may
    /// lead anywhere, such as to a checkout.
    pub fn recipe_relative_path(&self, location: &Location) -> Option<PathBuf> {
        let folders = [LAYERS, SPECS, FOLDER];
        let path = self
            .relative(location)
            .filter(|path| folders.iter().any(|top| path.starts_with(top)))?;
        let Location::Disk(on_disk) = location else { return Some(path) };
        let real = on_disk.canonicalize().ok()?;
        let mut tops = folders.into_iter().flat_map(|top| self.0.join(top).canonicalize());
        tops.any(|top| real.starts_with(top)).then_some(path)
    }

    /// Like [`Self::recipe_relative_path`]. A spec from another project also brings the sources that
    /// lie among that project's recipes.
    pub fn carried_source_path(&self, source: &Source, location: &Location) -> Option<PathBuf> {
        self.recipe_relative_path(location).or_else(|| {
            self.other_project(source)?.recipe_relative_path(location)?;
            self.carried_path(location).ok()
        })
    }

    /// The copy that this project carries of a source of another project's spec.
    pub(super) fn copy_of_source(&self, source: &Source, location: &Location) -> Option<Location> {
        let path = self.other_project(source)?.relative(location)?;
        let copy = self.0.join(self.carried_path(location).ok()?);
        let is_among_recipes = path.starts_with(LAYERS) || path.starts_with(SPECS);
        (is_among_recipes && copy.exists()).then_some(Location::Disk(copy))
    }

    /// The project of the file that declares `source`, unless that is this project.
    fn other_project(&self, source: &Source) -> Option<Self> {
        let file = source.file();
        self.relative(file).is_none().then(|| Self::containing(&file.path().with_file_name("")))
    }

    /// Where the content of `location` is: in this project's copy if it carries one, or else there.
    pub(super) fn stored_at(&self, location: &Location) -> Result<Location> {
        if self.relative(location).is_none() {
            let copy = self.0.join(self.carried_path(location)?);
            if copy.is_file() {
                return Ok(Location::Disk(copy));
            }
        }
        Ok(location.clone())
    }

    /// Reads a file. A copy keeps the original's location, from which its relative paths count.
    pub(super) fn read_file(&self, location: Location) -> Result<Option<File>> {
        let Some(bytes) = super::read(&self.stored_at(&location)?)? else { return Ok(None) };
        Ok(Some(File::new(location, &bytes)?))
    }
}
