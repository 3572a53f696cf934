//! The files that `make` writes into the output folder: what they are called, and how they are found again.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::location::Location;
use super::named_spec::{is_spec_name, listed_targets};
use super::output_record::{Origin, Record, RecordedFile};
use crate::base::diagnostic::Diagnostic;
use crate::base::event::{Event, Observer};
use crate::base::target::Target;
use crate::recipe::spec::Runtime;
use crate::system::project::FoundSpec;

/// The folder for images, unless the user names another.
pub const DEFAULT_OUT: &str = "out";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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

    /// The image for each of `targets`, or else for each usual target. Earlier `formats` are preferred.
    pub fn find(
        &self,
        targets: &[Target],
        formats: &[Format],
        observer: &dyn Observer,
    ) -> Result<Vec<Location>> {
        let record = self.record(observer)?;
        self.warn_of_overrides(&record, observer);
        let targets = match targets {
            [] => self.usual_targets(&record)?,
            _ => targets.iter().cloned().map(Some).collect(),
        };
        targets.iter().map(|target| self.locate(&record, target.as_ref(), formats)).collect()
    }

    /// The image for `target`, or else the name's only image. An image for no GPU fits any target.
    pub fn find_one(
        &self,
        target: Option<&Target>,
        formats: &[Format],
        observer: &dyn Observer,
    ) -> Result<Location> {
        let record = self.record(observer)?;
        self.warn_of_overrides(&record, observer);
        let target = match target {
            Some(_) if record.latest(target).is_none() && record.latest(None).is_some() => None,
            Some(target) => Some(target.clone()),
            None => match &self.usual_targets(&record)?[..] {
                [only] => only.clone(),
                _ => bail!(
                    Diagnostic::bad_input("the spec has several variants")
                        .hint("choose one with `--gpu`")
                ),
            },
        };
        self.locate(&record, target.as_ref(), formats)
    }

    /// The recorded targets, less those that `--gpu` added beside a spec's own. It is never empty.
    pub fn usual_targets(&self, record: &Record) -> Result<Vec<Option<Target>>> {
        if record.files.is_empty() {
            return Ok(listed_targets(&self.find_spec()?).into_iter().take(1).collect());
        }
        let usual = record.targets(|file| !file.is_for_unlisted_target());
        Ok(if usual.is_empty() { record.targets(|_| true) } else { usual })
    }

    /// The spec of this name, for a name that has no record.
    pub fn find_spec(&self) -> Result<FoundSpec> {
        FoundSpec::find(self.name).map_err(|mut error| {
            if let Some(unknown) = error.downcast_mut::<Diagnostic>()
                && unknown.place.is_none()
            {
                let folder = self.folder.display();
                unknown.hints.push(format!(
                    "`{folder}` has no record of that name either; to use an image's file, give its path"
                ));
            }
            error
        })
    }

    fn locate(
        &self,
        record: &Record,
        target: Option<&Target>,
        formats: &[Format],
    ) -> Result<Location> {
        Ok(Location::from_path(&self.path(target, self.require(record, target, formats)?.format)))
    }

    /// The first of `formats` that holds the image which was written last. `make --format` can leave an
    /// older image in another format.
    pub fn require<'r>(
        &self,
        record: &'r Record,
        target: Option<&Target>,
        formats: &[Format],
    ) -> Result<&'r RecordedFile> {
        let latest = record.latest(target).map(|file| file.digest);
        let found =
            (formats.iter().filter_map(|format| record.file(target, *format))).find(|file| {
                Some(file.digest) == latest && file.is_at(&self.path(target, file.format))
            });
        let Some(file) = found else { bail!(self.not_recorded(record, target, formats[0])?) };
        Ok(file)
    }

    /// The error for a file that is missing, or is not the one in the record.
    pub fn not_recorded(
        &self,
        record: &Record,
        target: Option<&Target>,
        format: Format,
    ) -> Result<Diagnostic> {
        let remedy = match self.named_spec(record)? {
            Some(named) => {
                let option = if format == Format::Sqsh { " --format sqsh" } else { "" };
                format!("run `{}{option}` first", named.make_command(target))
            }
            None => "make or pull it again".into(),
        };
        let folder = self.folder.display();
        let path = self.path(target, format);
        let file = path.file_name().unwrap_or_default().display();
        let problem = match record.latest(target) {
            _ if !path.exists() => {
                return Ok(
                    Diagnostic::bad_input(format!("`{folder}` has no `{file}`")).hint(remedy)
                );
            }
            Some(_) => format!("`{}` is not the image that was written last", path.display()),
            None => format!("`{folder}` has no record of `{file}`"),
        };
        Ok(Diagnostic::bad_input(problem)
            .hint(remedy)
            .hint("to use a file as it is, give its path"))
    }

    /// Says so if `--name` has given a spec's name to another image than that spec describes.
    pub fn warn_of_overrides(&self, record: &Record, observer: &dyn Observer) {
        let overrides = record.files.iter().map(RecordedFile::overrides);
        if let Some(overrides) = overrides.rev().find(|overrides| !overrides.is_empty())
            && is_spec_name(self.name)
        {
            observer
                .notify(Event::Warning(&format!("`{}` was made with `{overrides}`", self.name)));
        }
    }

    /// For a name that has no spec. That is to be expected only of a pulled image, or a bundle's.
    pub fn warn_of_missing_spec(&self, record: &Record, observer: &dyn Observer) {
        let problem = match record.files.last().map(|file| &file.origin) {
            Some(Origin::Made(recipe)) if recipe.spec.is_some() => "its spec is gone",
            Some(Origin::Unknown(_)) => "it has no record of its spec",
            _ => return,
        };
        let warning = format!("cannot tell whether `{}` is up to date: {problem}", self.name);
        observer.notify(Event::Warning(&warning));
    }
}
