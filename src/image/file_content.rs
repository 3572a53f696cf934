//! Tells whether a SIF or a squashfs still has the bytes that `make` or `pull` wrote.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};

use super::opened::describe_sif;
use super::output_record::{Origin, RecordedFile};
use super::outputs::Outputs;
use super::record_file::STATE_FOLDER;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::Observer;
use crate::system::atomic_file::{self, parent_folder};
use crate::system::host;

/// A file's size and mtime. The ctime would not do, since a job's hard link changes it.
pub(super) type Stamp = (u64, i64, i64);

pub(super) fn stamp(file: &Metadata) -> Stamp {
    (file.len(), file.mtime(), file.mtime_nsec())
}

impl Outputs<'_> {
    /// Whether the bytes of `file` have changed. It is hashed only if it has a new size or mtime.
    pub fn is_damaged(&self, file: &RecordedFile) -> Result<bool> {
        let Some(content) = file.content else { return Ok(false) };
        let path = self.path(file.target.as_ref(), file.format);
        let now = stamp(&fs_err::metadata(&path)?);
        if now == content.stamp || file.has_user_data(&path) {
            return Ok(false);
        }
        let mut note = self.folder.join(STATE_FOLDER).join(path.file_name().unwrap_or_default());
        note.as_mut_os_string().push(".hashed");
        let verdict = serde_json::to_vec(&(content.digest, now))?;
        if std::fs::read(&note).is_ok_and(|noted| noted == verdict) {
            return Ok(false);
        }
        let is_intact = Digest::from_reader(fs_err::File::open(&path)?)?.0 == content.digest;
        if is_intact {
            // A user who cannot write here only has to hash the file again.
            atomic_file::write(&note, &verdict).ok();
        }
        Ok(!is_intact)
    }
}

/// Fails if the record beside `path` says that its image was written with another digest than `found`.
pub fn ensure_as_recorded(path: &Path, found: Digest, observer: &dyn Observer) -> Result<()> {
    let folder = parent_folder(path);
    let file_name = path.file_name().unwrap_or_default();
    for entry in host::list(&folder.join(STATE_FOLDER))? {
        let name = entry.to_str().and_then(|entry| entry.strip_suffix(".json"));
        let Some(name) = name.filter(|name| file_name.to_string_lossy().starts_with(name)) else {
            continue;
        };
        let outputs = Outputs { folder, name };
        for file in outputs.record(observer)?.files {
            let differs = outputs.path(file.target.as_ref(), file.format).ends_with(file_name)
                && file.is_at(path)
                && file.content.is_some_and(|content| content.digest != found);
            ensure!(!differs || file.has_user_data(path), damage(path));
        }
    }
    Ok(())
}

/// Whether `path` is a SIF that a signature, an overlay or other data has made the user's own.
pub fn has_additions(path: &Path, written_size: u64) -> bool {
    path.metadata().is_ok_and(|file| file.len() > written_size) && describe_sif(path).is_ok()
}

impl RecordedFile {
    fn has_user_data(&self, path: &Path) -> bool {
        // A pulled SIF can come with an overlay, which changes in place.
        let came_with_overlay = || {
            describe_sif(path).is_ok_and(|sif| {
                sif.squashfs.is_none_or(|(offset, size)| offset.saturating_add(size) < self.size)
            })
        };
        has_additions(path, self.size) || self.origin == Origin::Pulled && came_with_overlay()
    }
}

pub fn damage(path: &Path) -> Diagnostic {
    let path = path.display();
    Diagnostic::failure(format!("`{path}` is damaged: it has changed since it was written"))
        .hint("delete it, and make or pull it again")
}
