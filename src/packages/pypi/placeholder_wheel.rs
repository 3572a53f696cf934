//! uv has no way to be told what is there already, so each such package gets a wheel with no content.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pep508_rs::{MarkerEnvironment, Requirement, VersionOrUrl};

use super::Interpreter;
use super::metadata::{in_force, is_met};
use crate::recipe::spec::python::{marker_environment, parse_requirement};

/// A package that the image has without a wheel from an index.
#[derive(Clone)]
pub struct Present {
    pub version: String,
    pub requires: Vec<String>,
    /// Who brought it, in words.
    pub bringer: String,
    /// The layer that has it, unless every layer sees it.
    pub layer: Option<String>,
    pub hold: Hold,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    /// It is installed, and a wheel takes its place if a requirement asks for another version.
    Preferred,
    /// It is installed, and stays.
    Fixed,
    /// A layer installs it, and whoever asks for it gets what it requires.
    Supplied,
    /// Whoever asks for it installs the wheel that is built of it.
    Built,
}

impl Present {
    /// What it requires of the others, and has. What conda or a vendor left unmet is not mended.
    pub fn met_requirements(
        &self,
        all: &BTreeMap<String, Self>,
        markers: &MarkerEnvironment,
    ) -> Vec<Requirement> {
        let mut requirements = in_force(&self.requires, markers);
        requirements.retain(|requirement| {
            all.get(requirement.name.as_ref())
                .is_some_and(|other| is_met(requirement, &other.version))
        });
        requirements
    }
}

/// Writes one for each of `all` into `folder`, and returns their paths.
pub fn write_all(
    all: &BTreeMap<String, Present>,
    python: &Interpreter,
    folder: &Path,
) -> Result<BTreeMap<String, PathBuf>> {
    let markers = marker_environment(&python.version);
    fs_err::create_dir_all(folder)?;
    let mut paths = BTreeMap::new();
    for (name, package) in all {
        let is_wanted = |requirement: &Requirement| {
            package.hold == Hold::Supplied || requirement.marker.top_level_extra().is_some()
        };
        let stated = package.requires.iter().filter_map(|line| parse_requirement(line));
        let mut requirements: Vec<_> = stated.filter(is_wanted).collect();
        if matches!(package.hold, Hold::Preferred | Hold::Fixed) {
            let met = package.met_requirements(all, &markers).into_iter();
            requirements
                .extend(met.map(|requirement| Requirement { extras: Vec::new(), ..requirement }));
        }
        let mut metadata =
            format!("Metadata-Version: 2.1\nName: {name}\nVersion: {}\n", package.version);
        for mut requirement in requirements {
            // uv would fetch an address by itself.
            requirement.version_or_url.take_if(|wanted| matches!(wanted, VersionOrUrl::Url(_)));
            writeln!(metadata, "Requires-Dist: {requirement}")?;
        }

        // With the best tags and a high build number, it wins over an index's wheel of its version.
        let stem = format!("{}-{}", name.replace('-', "_"), package.version.replace('-', "_"));
        let path = folder.join(format!("{stem}-99999-{}.whl", python.best_tags()));
        let mut wheel = zip::ZipWriter::new(fs_err::File::create(&path)?);
        for (part, text) in
            [("METADATA", &*metadata), ("RECORD", ""), ("WHEEL", "Wheel-Version: 1.0\n")]
        {
            wheel.start_file(
                format!("{stem}.dist-info/{part}"),
                zip::write::SimpleFileOptions::default(),
            )?;
            wheel.write_all(text.as_bytes())?;
        }
        wheel.finish()?;
        paths.insert(name.clone(), path);
    }
    Ok(paths)
}
