//! Which spec an image's name stands for.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;

use super::output_record::{Origin, Record, RecordedFile};
use super::outputs::{DEFAULT_OUT, Outputs};
use super::overrides::Overrides;
use crate::base::event::Observer;
use crate::base::shell_quoting::join_quoted;
use crate::base::target::Target;
use crate::recipe::spec::Location;
use crate::system::atomic_file::parent_folder;
use crate::system::project::{FoundSpec, Project, SPECS, is_path};

/// The arguments with which `make` builds the images of a name.
pub struct NamedSpec {
    /// A spec's name, or a path to one.
    pub spec: String,
    pub name: String,
    pub overrides: Overrides,
    pub out: PathBuf,
}

/// Whether the project or the catalogue has a spec of this name.
pub fn is_spec_name(text: &str) -> bool {
    !is_path(text) && Project::current().locate(SPECS, text).is_some()
}

/// What the images of `spec` are called in the folder `out`, if there is no `--name`. Overrides never take
/// the name of another spec or of another image.
pub fn default_image_name(
    spec: &str,
    overrides: &Overrides,
    out: &Path,
    observer: &dyn Observer,
) -> Result<String> {
    let name = overrides.image_name(spec);
    if overrides.is_empty() {
        return Ok(name);
    }
    let record = Outputs { folder: out, name: &name }.record(observer)?;
    // A bundle's image also has the overrides that the bundle was made with.
    let is_another = |file: &RecordedFile| !file.overrides().includes(overrides);
    let is_taken = is_spec_name(&name) || record.files.last().is_some_and(is_another);
    Ok(if is_taken { overrides.hashed_name(spec) } else { name })
}

/// The variants of a spec. With no targets, it has one variant for no GPU.
pub fn listed_targets(found: &FoundSpec) -> Vec<Option<Target>> {
    match &found.spec.targets[..] {
        [] => vec![None],
        targets => targets.iter().cloned().map(Some).collect(),
    }
}

/// The file of the project's own spec of this name.
fn project_spec(name: &str) -> Option<PathBuf> {
    match Project::current().locate(SPECS, name)? {
        Location::Disk(path) => Some(path),
        Location::Catalogue(_) => None,
    }
}

impl Outputs<'_> {
    /// A name stands for what was last made under it, unless that is not the project's spec of this name.
    ///
    /// Returns `None` if there is no spec to compare with: the image was pulled, came from a bundle, or
    /// was copied away from its project.
    pub fn named_spec(&self, record: &Record) -> Result<Option<NamedSpec>> {
        let named = |spec: &str, overrides| NamedSpec {
            spec: spec.into(),
            name: self.name.into(),
            overrides,
            out: self.folder.into(),
        };
        let Some(last) = record.files.last() else {
            self.find_spec()?;
            return Ok(Some(named(self.name, Overrides::default())));
        };
        let made_from = match last.recipe().and_then(|recipe| recipe.spec.as_deref()) {
            Some(recorded) => self.spec_from_record(recorded)?,
            None => None,
        };
        if project_spec(self.name).is_none() {
            return Ok(made_from.map(|spec| named(&spec, last.overrides())));
        }
        let is_from_it =
            made_from.as_deref() == Some(self.name) || matches!(last.origin, Origin::Unknown(_));
        Ok(Some(named(self.name, if is_from_it { last.overrides() } else { Overrides::default() })))
    }

    /// How the record names a spec. A path is relative, so that the project can be moved.
    pub fn spec_to_record(&self, found: &FoundSpec) -> Result<Option<String>> {
        Ok(match &found.location {
            _ if found.bundle.is_some() => None,
            Location::Catalogue(_) => Some(found.spec.name.clone()),
            Location::Disk(path) => Some(path_from(self.folder, path)?),
        })
    }

    /// How a command in the current folder names a recorded spec. Returns `None` if the spec is gone.
    fn spec_from_record(&self, recorded: &str) -> Result<Option<String>> {
        if !is_path(recorded) {
            return Ok(is_spec_name(recorded).then(|| recorded.into()));
        }
        let path = self.folder.join(recorded);
        if !path.is_file() {
            return Ok(None);
        }
        let here = Path::new(".");
        let from_here = path_from(here, &path)?;
        let name = spec_name(recorded);
        let own = project_spec(&name).map(|own| path_from(here, &own)).transpose()?;
        Ok(Some(if own.as_ref() == Some(&from_here) { name } else { from_here }))
    }
}

impl NamedSpec {
    /// Whether the images are called as their spec is.
    pub fn has_own_name(&self) -> bool {
        self.name == spec_name(&self.spec)
    }

    /// The command, for a hint.
    pub fn make_command(&self, target: Option<&Target>) -> String {
        let mut words = vec!["imgbuild".into(), "make".into(), self.spec.clone()];
        words.extend(self.overrides.arguments());
        if self.name != self.overrides.image_name(&spec_name(&self.spec)) {
            words.extend(["--name".into(), self.name.clone()]);
        }
        if let Some(target) = target {
            words.extend(["--gpu".into(), target.to_string()]);
        }
        if self.out.as_os_str() != DEFAULT_OUT {
            words.extend(["-o".into(), self.out.display().to_string()]);
        }
        join_quoted(&words)
    }
}

fn spec_name(spec: &str) -> String {
    match Path::new(spec).file_stem() {
        Some(stem) if is_path(spec) => stem.to_string_lossy().into(),
        _ => spec.into(),
    }
}

/// The relative path from `folder` to `file`. It has a `/` in it, so that it is not taken for a name.
fn path_from(folder: &Path, file: &Path) -> Result<String> {
    let from = fs_err::canonicalize(folder)?;
    let to = fs_err::canonicalize(parent_folder(file))?.join(file.file_name().unwrap_or_default());
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    let path: PathBuf = up.chain(to.components().skip(shared)).collect();
    Ok(if path.starts_with("..") { path } else { Path::new(".").join(path) }.display().to_string())
}
