//! What a look at a package's source tells of its build. None of its code runs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bstr::{BString, ByteSlice};
use globset::Glob;

use super::metadata::Metadata;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::image_path::normalize;
use crate::format::compression::decompress;
use crate::recipe::spec::python::Pyproject;
use crate::recipe::spec::{BuildSetup, Catalogue, Ecosystem, File, Location};
use crate::sources::path::Listing;

/// The files that say how a package is built.
const BUILD_FILES: [&str; 5] =
    ["CMakeLists.txt", "meson.build", "pyproject.toml", "setup.cfg", "setup.py"];
const MAX_TEXT: u64 = 4 << 20;
/// What pip assumes of a package that does not say.
const LEGACY_BACKEND: &str = "setuptools.build_meta:__legacy__";
const LEGACY_REQUIRES: [&str; 2] = ["setuptools>=40.8.0", "wheel"];
/// Scripts from before PEP 518 import these, and count on their being installed.
const UNDECLARED_IMPORTS: [&str; 4] = ["cython", "numpy", "packaging", "pybind11"];
/// Backends that are programs of their own read these, unseen by Python.
const DOCUMENTS: [&str; 5] = ["COPYING", "LICEN", "NOTICE", "README", "VERSION"];

/// A source's paths, and the texts of those that describe it.
#[derive(Default)]
pub struct SourceFiles {
    paths: BTreeSet<String>,
    texts: BTreeMap<String, String>,
}

fn is_descriptive(path: &str) -> bool {
    BUILD_FILES.contains(&path)
        || path == "PKG-INFO"
        || path.ends_with(".egg-info/requires.txt") && path.split('/').count() <= 3
}

impl SourceFiles {
    pub fn of_folder(listing: &Listing) -> Result<Self> {
        let mut files = Self::default();
        for (path, place) in listing {
            let path = path.to_str_lossy().into_owned();
            if BUILD_FILES.contains(&&*path) {
                files.texts.insert(path.clone(), text_of(fs_err::File::open(place)?)?);
            }
            files.paths.insert(path);
        }
        Ok(files)
    }

    /// Of the package in `subdirectory` of a tar or a zip, which counts from its top folder if it has one.
    pub fn of_archive(file: &Path, subdirectory: &str) -> Result<Self> {
        let mut all = BTreeMap::new();
        let mut add = |path: BString, content: &mut dyn Read| {
            let path = path.to_string();
            let name = path.rsplit('/').next().unwrap_or_default();
            let is_read = is_descriptive(name) || name == "requires.txt";
            all.insert(path, is_read.then(|| text_of(content)).transpose()?);
            anyhow::Ok(())
        };
        let mut start = [0; 2];
        fs_err::File::open(file)?.read_exact(&mut start)?;
        if start == *b"PK" {
            let mut archive = zip::ZipArchive::new(fs_err::File::open(file)?)?;
            for number in 0..archive.len() {
                let mut member = archive.by_index(number)?;
                if member.is_file() {
                    add(normalize(member.name_raw()), &mut member)?;
                }
            }
        } else {
            let mut archive =
                tar::Archive::new(decompress(BufReader::new(fs_err::File::open(file)?))?);
            for member in archive.entries()? {
                let mut member = member?;
                if matches!(
                    member.header().entry_type(),
                    tar::EntryType::Regular | tar::EntryType::Symlink
                ) {
                    add(normalize(&member.path_bytes()), &mut member)?;
                }
            }
        }

        let first = all.keys().next().and_then(|path| path.split_inclusive('/').next());
        let top =
            first.filter(|top| top.ends_with('/') && all.keys().all(|path| path.starts_with(top)));
        let top = top.unwrap_or_default().to_owned();
        let mut files = Self::default();
        for (path, text) in all {
            let path = Path::new(&path[top.len()..]);
            // History belongs to the whole repository.
            let inside =
                path.strip_prefix(subdirectory).ok().or(path.starts_with(".git").then_some(path));
            let Some(path) = inside.map(|inside| inside.display().to_string()) else { continue };
            files
                .texts
                .extend(text.filter(|_| is_descriptive(&path)).map(|text| (path.clone(), text)));
            files.paths.insert(path);
        }
        Ok(files)
    }

    /// What an sdist's maker found its metadata to be.
    pub fn recorded_metadata(&self) -> Option<Metadata> {
        let requires = self.texts.iter().find(|(path, _)| path.ends_with("requires.txt"));
        Some(Metadata::parse(self.texts.get("PKG-INFO")?, requires.map(|(_, text)| text.as_str())))
    }

    /// Whether its build files hold one of `words`, in any letter case.
    pub fn mentions(&self, words: &[impl AsRef<str>]) -> bool {
        let texts = BUILD_FILES.iter().filter_map(|name| self.texts.get(*name));
        texts
            .map(|text| text.to_lowercase())
            .any(|text| words.iter().any(|word| text.contains(&word.as_ref().to_lowercase())))
    }

    /// `more` are build requirements that the package itself does not state.
    pub fn setup(&self, catalogue: &Catalogue, more: &[String]) -> Result<BuildSetup> {
        let pyproject = self.texts.get("pyproject.toml");
        if pyproject.is_none() && !self.texts.contains_key("setup.py") {
            bail!(Diagnostic::bad_input("it has no `pyproject.toml` and no `setup.py`").hint(
                "if the package lies in a folder of it, add `#subdirectory=FOLDER` to the address"
            ));
        }
        let parse = |text: &String| {
            Pyproject::parse(&File::new(Location::Disk("pyproject.toml".into()), text.as_bytes())?)
        };
        let stated = pyproject.map(parse).transpose()?.and_then(|project| project.build_system);
        let imports = self.imports();
        let mut setup = BuildSetup { backend: LEGACY_BACKEND.into(), ..BuildSetup::default() };
        if let Some(system) = stated {
            setup.backend = system.build_backend.unwrap_or(setup.backend);
            setup.backend_path = system.backend_path;
            setup.build_requires = system.requires;
        } else {
            let undeclared = UNDECLARED_IMPORTS.into_iter().filter(|name| imports.contains(*name));
            setup.build_requires =
                LEGACY_REQUIRES.into_iter().chain(undeclared).map(String::from).collect();
        }
        setup.build_requires.extend_from_slice(more);

        let required = setup.build_requires.iter().map(|line| Ecosystem::Pypi.package_in(line));
        let used: BTreeSet<_> = required.chain(imports).collect();
        for layer in catalogue.layers() {
            let automatic = layer.automatic();
            let imported: Vec<_> =
                automatic.imports.iter().filter(|name| used.contains(*name)).collect();
            let is_mentioned = automatic.mentions.is_empty() || self.mentions(&automatic.mentions);
            if !imported.is_empty()
                || is_mentioned && self.has_any(&automatic.compiles).context(layer.name.clone())?
            {
                setup.build_needs.insert(layer.name.clone());
            }
            let is_installed = |name: &&String| automatic.with.contains(&format!("pypi:{name}"));
            setup.matches.extend(imported.into_iter().filter(is_installed).cloned());
        }
        Ok(setup)
    }

    fn has_any(&self, patterns: &[String]) -> Result<bool> {
        let mut set = globset::GlobSetBuilder::new();
        for pattern in patterns {
            set.add(Glob::new(pattern)?);
        }
        let set = set.build()?;
        Ok(self.paths.iter().any(|path| set.is_match(path)))
    }

    /// The packages that its `setup.py` imports.
    fn imports(&self) -> BTreeSet<String> {
        let lines = self.texts.get("setup.py").into_iter().flat_map(|script| script.lines());
        let imported = lines.filter_map(|line| {
            let line = line.trim_start();
            line.strip_prefix("import ").or_else(|| line.strip_prefix("from ")?.split(' ').next())
        });
        let modules = imported
            .flat_map(|list| list.split(','))
            .filter_map(|module| module.trim().split(['.', ' ']).next());
        modules.map(|module| Ecosystem::Pypi.package_in(module)).collect()
    }

    /// The files that its build reads: those that it was seen to, and those that its build files name.
    pub fn reads(&self, seen: &[String]) -> BTreeSet<String> {
        let names =
            |file: &str, path: &str| self.texts.get(file).is_some_and(|text| text.contains(path));
        let is_read = |path: &&String| {
            // Linters' settings name modules too.
            let settings = ["pyproject.toml", "setup.cfg"];
            let mut files = BUILD_FILES.iter().filter(|file| {
                Path::new(path).extension() != Some("py".as_ref()) || !settings.contains(file)
            });
            seen.contains(path)
                || self.texts.contains_key(*path)
                || DOCUMENTS.iter().any(|start| path.to_uppercase().starts_with(start))
                || path.starts_with("bin/")
                || files.any(|file| names(file, path))
        };
        self.paths.iter().filter(is_read).cloned().collect()
    }
}

/// Of the files at `paths` in a folder.
pub fn digest_of(listing: &Listing, paths: &BTreeSet<String>) -> Digest {
    // A link that leads nowhere has no content.
    let content = |path: &String| {
        std::fs::File::open(listing.get(path.as_bytes().as_bstr())?)
            .and_then(Digest::of_reader)
            .ok()
    };
    Digest::of_value(&paths.iter().map(|path| (path, content(path))).collect::<Vec<_>>())
}

fn text_of(file: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_TEXT).read_to_end(&mut bytes)?;
    Ok(bytes.to_str_lossy().into())
}
