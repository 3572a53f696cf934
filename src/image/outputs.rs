//! The files that `make` writes into the output folder: what they are called, and how they are found again.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::choose_variant;
use super::location::Location;
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::base::shell_quoting::quote_if_needed;
use crate::base::target::Target;
use crate::format::oci::{index, layout};
use crate::format::sif;
use crate::recipe::spec::Runtime;
use crate::system::project::FoundSpec;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Oci,
    Sif,
    Sqsh,
}

impl Format {
    pub fn for_runtime(runtime: Runtime) -> Self {
        match runtime {
            Runtime::Apptainer | Runtime::Singularity => Self::Sif,
            Runtime::Podman | Runtime::PodmanHpc => Self::Oci,
            Runtime::Pyxis => Self::Sqsh,
        }
    }

    pub fn extension(self) -> &'static str {
        match self {
            Self::Oci => "oci",
            Self::Sif => "sif",
            Self::Sqsh => "sqsh",
        }
    }
}

/// `NAME-TARGET`, as a variant's files are called.
pub fn file_stem(name: &str, target: Option<&Target>) -> String {
    match target {
        Some(target) => format!("{name}-{}", target.slug()),
        None => name.into(),
    }
}

/// The images of one name in one folder.
pub struct Outputs<'a> {
    pub folder: &'a Path,
    pub name: &'a str,
}

impl Outputs<'_> {
    pub fn path(&self, target: Option<&Target>, format: Format) -> PathBuf {
        self.folder.join(format!("{}.{}", file_stem(self.name, target), format.extension()))
    }

    /// The image for each of `targets`, or else for each target that the spec lists.
    /// Earlier `formats` are preferred.
    pub fn find(&self, targets: &[Target], formats: &[Format]) -> Result<Vec<Location>> {
        let targets = match (targets, FoundSpec::find(self.name)) {
            ([], Ok(found)) => found.spec.targets,
            // An image that was made under `--name` has no spec of that name.
            ([], Err(no_spec)) => {
                let targets = [None].into_iter().chain(known_targets().map(Some));
                let found: Vec<_> =
                    targets.filter_map(|target| self.newest(target.as_ref(), formats)).collect();
                return if found.is_empty() { Err(no_spec) } else { Ok(found) };
            }
            (targets, _) => targets.to_vec(),
        };
        if targets.is_empty() {
            return Ok(vec![self.require(None, formats)?]);
        }
        targets.iter().map(|target| self.require(Some(target), formats)).collect()
    }

    /// The image for `target`, or else the spec's only image. An image for no GPU fits any target.
    pub fn find_one(&self, target: Option<&Target>, formats: &[Format]) -> Result<Location> {
        if let Some(target) = target {
            return self
                .require(Some(target), formats)
                .or_else(|error| self.newest(None, formats).ok_or(error));
        }
        match &self.find(&[], formats)?[..] {
            [only] => Ok(only.clone()),
            _ => bail!(
                Diagnostic::bad_input("the spec has several variants")
                    .hint("choose one with `--gpu`")
            ),
        }
    }

    /// The variant to start on a machine with these GPUs.
    pub fn find_for_devices(&self, devices: &[Target], format: Format) -> Result<PathBuf> {
        let name = self.name;
        let listed = FoundSpec::find(name).map(|found| found.spec.targets);
        let targets = listed.iter().flatten().cloned().chain(known_targets());
        let targets: BTreeSet<_> = targets.map(Some).chain([None]).collect();
        let made: Vec<_> = targets
            .into_iter()
            .filter(|target| self.path(target.as_ref(), format).exists())
            .collect();
        if made.is_empty() {
            listed?;
            let folder = self.folder.display();
            let extension = format.extension();
            let command = format!("imgbuild make {} --format {extension}", quote_if_needed(name));
            bail!(
                Diagnostic::bad_input(format!("`{folder}` has no `.{extension}` of `{name}`"))
                    .hint(format!("run `{command}` first"))
            );
        }
        let Some(chosen) = choose_variant::choose_to_run(&made, devices) else {
            let choices = quoted_list(made.iter().flatten());
            bail!(
                Diagnostic::bad_input(format!(
                    "`{name}` has several variants, and no GPU here chooses among them"
                ))
                .hint(format!("choose with `--gpu` or `--site`: {choices}"))
            );
        };
        Ok(self.path(made[chosen].as_ref(), format))
    }

    fn require(&self, target: Option<&Target>, formats: &[Format]) -> Result<Location> {
        let Some(location) = self.newest(target, formats) else {
            let folder = self.folder.display();
            let file = format!("{}.{}", file_stem(self.name, target), formats[0].extension());
            let gpu = target.map(|target| format!(" --gpu {target}")).unwrap_or_default();
            bail!(
                Diagnostic::bad_input(format!("`{folder}` has no `{file}`"))
                    .hint(format!("run `imgbuild make {}{gpu}` first", quote_if_needed(self.name)))
            );
        };
        Ok(location)
    }

    /// The first of `formats` that holds the image which was made last. `make --format` can leave an
    /// older image in another format.
    fn newest(&self, target: Option<&Target>, formats: &[Format]) -> Option<Location> {
        let describe = |format: &Format| {
            let path = self.path(target, *format);
            let file = if path.is_dir() { path.join(layout::INDEX) } else { path.clone() };
            let modified = file.metadata().ok()?.modified().ok()?;
            Some((modified, manifest_digest(&path), path))
        };
        let found: Vec<_> = formats.iter().filter_map(describe).collect();
        let (_, newest, _) =
            found.iter().max_by_key(|(modified, digest, _)| (digest.is_some(), *modified))?;
        let (.., path) = found.iter().find(|(_, digest, _)| digest == newest)?;
        Some(Location::from_path(path))
    }
}

fn known_targets() -> impl Iterator<Item = Target> {
    Target::processors().filter_map(|name| name.parse().ok())
}

/// The digest of the image in a layout or in one of our SIFs.
fn manifest_digest(path: &Path) -> Option<Digest> {
    if path.is_dir() {
        let json = std::fs::read(path.join(layout::INDEX)).ok()?;
        return index::digest(index::parse(&json).ok()?.first()?).ok();
    }
    Some(sif::describe(&mut std::fs::File::open(path).ok()?).ok()?.image?.digest())
}
