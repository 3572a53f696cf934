//! Reads and writes the record of a name, which is `OUT/.imgbuild/NAME.json`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::location::read_layout;
use super::opened::describe_sif;
use super::output_record::{Origin, Record, RecordedFile};
use super::outputs::{Format, Outputs};
use super::overrides::Overrides;
use crate::base::event::{Event, Observer};
use crate::format::oci::{label, layout};
use crate::system::{atomic_file, cachedir_tag, host};

/// The folder, inside an output folder, that holds the records and the images of batch jobs.
pub const STATE_FOLDER: &str = ".imgbuild";

/// Creates [`STATE_FOLDER`] in `out`, and returns its path.
pub(super) fn create_state_folder(out: &Path) -> Result<PathBuf> {
    let folder = out.join(STATE_FOLDER);
    // `out` may lie in a `path` source, which must not change with the record.
    cachedir_tag::create_in(&folder)?;
    atomic_file::write(&folder.join(".gitignore"), b"*\n")?;
    Ok(folder)
}

impl Outputs<'_> {
    pub(super) fn state_file(&self, extension: &str) -> PathBuf {
        self.folder.join(STATE_FOLDER).join(format!("{}.{extension}", self.name))
    }

    pub fn has_record(&self) -> bool {
        self.state_file("json").is_file()
    }

    /// The record is empty if there is no image of this name.
    pub fn record(&self, observer: &dyn Observer) -> Result<Record> {
        let path = self.state_file("json");
        let Some(json) = host::read_if_present(&path)? else { return self.record_from_labels() };
        serde_json::from_slice(&json).or_else(|error| {
            let warning = format!("`{}` is damaged, and is ignored: {error}", path.display());
            observer.notify(Event::Warning(&warning));
            self.record_from_labels()
        })
    }

    /// Describes the images that came without a record, as those do that were copied to a cluster.
    fn record_from_labels(&self) -> Result<Record> {
        let names = host::list(self.folder)?.into_iter();
        let mut files: Vec<_> = names
            .filter(|name| name.as_encoded_bytes().starts_with(self.name.as_bytes()))
            .filter_map(|name| self.describe(&self.folder.join(name)))
            .collect();
        files.sort_by_key(|file| file.written_at);
        Ok(Record { files })
    }

    /// Returns `None` unless `path` is an image, and is where this name keeps the image's own target.
    fn describe(&self, path: &Path) -> Option<RecordedFile> {
        let (format, image, last_written) = match path.extension()?.to_str()? {
            "oci" => (Format::Oci, read_layout(path).ok()?, path.join(layout::INDEX)),
            "sif" if path.is_file() => (Format::Sif, describe_sif(path).ok()?.image?, path.into()),
            _ => return None,
        };
        let target = image.target();
        if self.path(target.as_ref(), format) != path {
            return None;
        }
        let arguments: Vec<String> = match image.config.runtime.labels.get(label::RECIPE) {
            Some(json) => serde_json::from_str(json).ok()?,
            None => Vec::new(),
        };
        let flags = arguments.get(1..).unwrap_or_default();
        let origin = Origin::Unknown(Overrides::from_arguments(flags));
        let mut file =
            RecordedFile::new(path, target, format, image.digest(), None, origin).ok()?;
        file.is_resumed = image.config.runtime.labels.contains_key(label::RESUMED);
        file.written_at = last_written.metadata().ok()?.modified().ok()?.try_into().ok()?;
        Some(file)
    }

    /// The caller holds [`Self::lock`].
    pub fn save_record(&self, record: &Record) -> Result<()> {
        atomic_file::write(&self.state_file("json"), &serde_json::to_vec_pretty(record)?)
    }
}
