//! Writes an empty wheel for each package that is present, since uv cannot be told of them
//! otherwise.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pep508_rs::{Requirement, VersionOrUrl};
use zip::write::SimpleFileOptions;

use crate::packages::pypi::{Interpreter, PresentKind, PresentPackage};
use crate::recipe::spec::python::{marker_environment, parse_requirement};

/// Writes a wheel for each of `present` into `folder`, and returns their paths by package name.
pub fn write_all(
    present: &BTreeMap<String, PresentPackage>,
    python: &Interpreter,
    folder: &Path,
) -> Result<BTreeMap<String, PathBuf>> {
    let markers = marker_environment(&python.version);
    fs_err::create_dir_all(folder)?;
    let mut paths = BTreeMap::new();
    for (name, package) in present {
        let mut requirements: Vec<_> = package
            .requires
            .iter()
            .filter_map(|line| parse_requirement(line))
            .filter(|requirement| {
                package.kind == PresentKind::Supplied
                    || requirement.marker.top_level_extra().is_some()
            })
            .collect();
        if package.is_preinstalled() {
            for requirement in package.satisfied_requirements(present, &markers) {
                requirements.push(Requirement { extras: Vec::new(), ..requirement });
            }
        }
        paths.insert(name.clone(), write(name, &package.version, requirements, python, folder)?);
    }
    Ok(paths)
}

fn write(
    name: &str,
    version: &str,
    requirements: Vec<Requirement>,
    python: &Interpreter,
    folder: &Path,
) -> Result<PathBuf> {
    let mut metadata = format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n");
    for mut requirement in requirements {
        // uv would fetch a URL by itself.
        requirement.version_or_url.take_if(|wanted| matches!(wanted, VersionOrUrl::Url(_)));
        writeln!(metadata, "Requires-Dist: {requirement}")?;
    }

    // The best tags and a high build number make it win over an index's wheel of the same version.
    let stem = format!("{}-{}", name.replace('-', "_"), version.replace('-', "_"));
    let path = folder.join(format!("{stem}-99999-{}.whl", python.best_tags()));
    let mut wheel = zip::ZipWriter::new(fs_err::File::create(&path)?);
    let files = [("METADATA", &*metadata), ("RECORD", ""), ("WHEEL", "Wheel-Version: 1.0\n")];
    for (file, text) in files {
        wheel.start_file(format!("{stem}.dist-info/{file}"), SimpleFileOptions::default())?;
        wheel.write_all(text.as_bytes())?;
    }
    wheel.finish()?;
    Ok(path)
}
