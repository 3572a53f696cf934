//! Works out from a Python package's source files how it is built, without running its code.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bstr::{BString, ByteSlice};
use globset::{Glob, GlobSetBuilder};

use super::metadata::Metadata;
use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::normalize;
use crate::format::compression::decompress;
use crate::recipe::spec::python::Pyproject;
use crate::recipe::spec::{BuildSetup, Catalogue, Ecosystem, File, Location};

/// The files that say how a package is built.
const BUILD_FILES: [&str; 5] =
    ["CMakeLists.txt", "meson.build", "pyproject.toml", "setup.cfg", "setup.py"];
const MAX_TEXT_SIZE: u64 = 4 << 20;
/// pip assumes this backend and these requirements for a package that names none.
const LEGACY_BACKEND: &str = "setuptools.build_meta:__legacy__";
const LEGACY_REQUIRES: [&str; 2] = ["setuptools>=40.8.0", "wheel"];
/// Scripts from before PEP 518 import these, and count on their being installed.
const UNDECLARED_IMPORTS: [&str; 4] = ["cython", "numpy", "packaging", "pybind11"];
/// Backends that are separate programs read files with these prefixes, and Python cannot see that.
const DOCUMENT_PREFIXES: [&str; 5] = ["COPYING", "LICEN", "NOTICE", "README", "VERSION"];

/// The paths of a source's files, and the text of its build and metadata files.
#[derive(Default)]
pub struct SourceFiles {
    paths: BTreeSet<String>,
    texts: BTreeMap<String, String>,
}

fn is_build_or_metadata_file(path: &str) -> bool {
    BUILD_FILES.contains(&path)
        || path == "PKG-INFO"
        || path.ends_with(".egg-info/requires.txt") && path.split('/').count() <= 3
}

impl SourceFiles {
    /// `listing` maps each path in the source to its location on disk.
    pub fn from_folder(listing: &BTreeMap<BString, PathBuf>) -> Result<Self> {
        let mut files = Self::default();
        for (path, disk_path) in listing {
            let path = path.to_str_lossy().into_owned();
            if BUILD_FILES.contains(&&*path) {
                files.texts.insert(path.clone(), read_text(fs_err::File::open(disk_path)?)?);
            }
            files.paths.insert(path);
        }
        Ok(files)
    }

    /// Reads the package in `subdirectory` of a tar or a zip. If the archive has one top folder,
    /// `subdirectory` is relative to that.
    pub fn from_archive(file: &Path, subdirectory: &str) -> Result<Self> {
        let members = read_members(file)?;
        let top_folder =
            members.keys().next().and_then(|path| path.split_inclusive('/').next()).filter(|top| {
                top.ends_with('/') && members.keys().all(|path| path.starts_with(top))
            });
        let prefix_length = top_folder.map_or(0, str::len);
        let mut files = Self::default();
        for (path, text) in members {
            let path = Path::new(&path[prefix_length..]);
            let path = match path.strip_prefix(subdirectory) {
                Ok(relative) => relative,
                // The history belongs to the whole repository.
                Err(_) if path.starts_with(".git") => path,
                Err(_) => continue,
            };
            let path = path.display().to_string();
            if let Some(text) = text
                && is_build_or_metadata_file(&path)
            {
                files.texts.insert(path.clone(), text);
            }
            files.paths.insert(path);
        }
        Ok(files)
    }

    /// Returns the metadata that was recorded when the sdist was made.
    pub fn recorded_metadata(&self) -> Option<Metadata> {
        let requires = self.texts.iter().find(|(path, _)| path.ends_with("requires.txt"));
        Some(Metadata::parse(self.texts.get("PKG-INFO")?, requires.map(|(_, text)| text.as_str())))
    }

    /// Whether the build files contain one of `words`, in any letter case.
    pub fn mentions(&self, words: &[impl AsRef<str>]) -> bool {
        let texts = BUILD_FILES.iter().filter_map(|name| self.texts.get(*name));
        texts
            .map(|text| text.to_lowercase())
            .any(|text| words.iter().any(|word| text.contains(&word.as_ref().to_lowercase())))
    }

    /// Works out the package's backend, its build requirements and the layers that its build needs.
    /// `extra_requires` are build requirements that the package itself does not state.
    pub fn build_setup(
        &self,
        catalogue: &Catalogue,
        extra_requires: &[String],
    ) -> Result<BuildSetup> {
        let pyproject = self.texts.get("pyproject.toml");
        if pyproject.is_none() && !self.texts.contains_key("setup.py") {
            bail!(Diagnostic::bad_input("it has no `pyproject.toml` and no `setup.py`").hint(
                "if the package lies in a folder of it, add `#subdirectory=FOLDER` to the address"
            ));
        }
        let build_system = match pyproject {
            Some(text) => {
                let file = File::new(Location::Disk("pyproject.toml".into()), text.as_bytes())?;
                Pyproject::parse(&file)?.build_system
            }
            None => None,
        };
        let imports = self.imports();
        let mut setup = BuildSetup { backend: LEGACY_BACKEND.into(), ..BuildSetup::default() };
        if let Some(system) = build_system {
            setup.backend = system.build_backend.unwrap_or(setup.backend);
            setup.backend_path = system.backend_path;
            setup.build_requires = system.requires;
        } else {
            let undeclared = UNDECLARED_IMPORTS.into_iter().filter(|name| imports.contains(*name));
            setup.build_requires =
                LEGACY_REQUIRES.into_iter().chain(undeclared).map(String::from).collect();
        }
        setup.build_requires.extend_from_slice(extra_requires);

        let required = setup.build_requires.iter().map(|line| Ecosystem::Pypi.package_name(line));
        let used: BTreeSet<_> = required.chain(imports).collect();
        for layer in catalogue.layers() {
            let automatic = layer.automatic();
            let imported: Vec<_> =
                automatic.imports.iter().filter(|name| used.contains(*name)).collect();
            let is_mentioned = automatic.mentions.is_empty() || self.mentions(&automatic.mentions);
            if !imported.is_empty()
                || is_mentioned
                    && self.has_file_matching(&automatic.compiles).context(layer.name.clone())?
            {
                setup.build_needs.insert(layer.name.clone());
            }
            let is_installed = |name: &&String| automatic.with.contains(&format!("pypi:{name}"));
            setup.matches.extend(imported.into_iter().filter(is_installed).cloned());
        }
        Ok(setup)
    }

    fn has_file_matching(&self, patterns: &[String]) -> Result<bool> {
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            set.add(Glob::new(pattern)?);
        }
        let set = set.build()?;
        Ok(self.paths.iter().any(|path| set.is_match(path)))
    }

    /// Returns the packages that `setup.py` imports.
    fn imports(&self) -> BTreeSet<String> {
        let Some(script) = self.texts.get("setup.py") else { return BTreeSet::new() };
        let imported = script.lines().filter_map(|line| {
            let line = line.trim_start();
            line.strip_prefix("import ").or_else(|| line.strip_prefix("from ")?.split(' ').next())
        });
        let modules = imported
            .flat_map(|list| list.split(','))
            .filter_map(|module| module.trim().split(['.', ' ']).next());
        modules.map(|module| Ecosystem::Pypi.package_name(module)).collect()
    }

    /// Returns the files that the build reads: the `observed` ones, and those that it is likely to.
    pub fn build_inputs(&self, observed: &[String]) -> BTreeSet<String> {
        let inputs = self.paths.iter().filter(|path| {
            observed.contains(path)
                || self.texts.contains_key(*path)
                || DOCUMENT_PREFIXES.iter().any(|prefix| path.to_uppercase().starts_with(prefix))
                || path.starts_with("bin/")
                || self.is_named_in_build_files(path)
        });
        inputs.cloned().collect()
    }

    fn is_named_in_build_files(&self, path: &str) -> bool {
        let is_module = Path::new(path).extension() == Some("py".as_ref());
        BUILD_FILES
            .into_iter()
            // Linters' settings name modules too, so these two files do not count for a module.
            .filter(|file| !(is_module && matches!(*file, "pyproject.toml" | "setup.cfg")))
            .filter_map(|file| self.texts.get(file))
            .any(|text| text.contains(path))
    }
}

/// Lists the files of a tar or a zip, with the text of each that may be a build or metadata file.
fn read_members(file: &Path) -> Result<BTreeMap<String, Option<String>>> {
    let mut members = BTreeMap::new();
    let mut add = |path: BString, content: &mut dyn Read| {
        let path = path.to_string();
        let name = path.rsplit('/').next().unwrap_or_default();
        let is_needed = is_build_or_metadata_file(name) || name == "requires.txt";
        let text = if is_needed { Some(read_text(content)?) } else { None };
        members.insert(path, text);
        anyhow::Ok(())
    };
    let mut magic = [0; 2];
    fs_err::File::open(file)?.read_exact(&mut magic)?;
    if magic == *b"PK" {
        let mut archive = zip::ZipArchive::new(fs_err::File::open(file)?)?;
        for number in 0..archive.len() {
            let mut member = archive.by_index(number)?;
            if member.is_file() {
                add(normalize(member.name_raw()), &mut member)?;
            }
        }
    } else {
        let mut archive = tar::Archive::new(decompress(BufReader::new(fs_err::File::open(file)?))?);
        for member in archive.entries()? {
            let mut member = member?;
            let kind = member.header().entry_type();
            if matches!(kind, tar::EntryType::Regular | tar::EntryType::Symlink) {
                add(normalize(&member.path_bytes()), &mut member)?;
            }
        }
    }
    Ok(members)
}

fn read_text(file: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_TEXT_SIZE).read_to_end(&mut bytes)?;
    Ok(bytes.to_str_lossy().into())
}
