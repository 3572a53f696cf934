//! Files that appear whole or not at all: write, sync, rename.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::host;
use crate::slots::both;

const PREFIX: &str = ".imgbuild-draft-";
/// A draft is locked just after it is made. One this young may not be locked yet.
const GRACE: Duration = Duration::from_secs(10);

pub const READ_ONLY: u32 = 0o444;
pub const WRITABLE: u32 = 0o666;
pub const EXECUTABLE: u32 = 0o777;

/// A file being written. Dropping it deletes it.
pub struct Draft(NamedTempFile);

impl Draft {
    /// `mode` is narrowed by the umask.
    pub fn new(folder: &Path, mode: u32) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        let file =
            builder.prefix(PREFIX).permissions(Permissions::from_mode(mode)).tempfile_in(folder);
        let file = file.with_context(|| format!("cannot write in `{}`", folder.display()))?;
        // The lock only tells `sweep` that the writer lives. Some file systems have none.
        file.as_file().try_lock().ok();
        Ok(Self(file))
    }

    /// A draft of `path`, a file of the user's. Its folder is made, and swept.
    pub fn beside(path: &Path, mode: u32) -> Result<Self> {
        fs_err::create_dir_all(folder_of(path))?;
        sweep(folder_of(path))?;
        Self::new(folder_of(path), mode)
    }

    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn commit(self, path: &Path) -> Result<()> {
        self.settle(path, |draft| draft.persist(path).map_err(Into::into))
    }

    /// Leaves a file that is already there, so the first writer wins.
    pub fn commit_unless_present(self, path: &Path) -> Result<()> {
        self.settle(path, |draft| match draft.persist_noclobber(path) {
            Ok(file) => Ok(file),
            Err(lost) if path.exists() => Ok(lost.file.into_file()),
            // The file system has neither hard links nor an exclusive rename.
            Err(failed) => Ok(failed.file.persist(path)?),
        })
    }

    fn settle(
        self,
        path: &Path,
        rename: impl FnOnce(NamedTempFile) -> io::Result<File>,
    ) -> Result<()> {
        (self.file().sync_all())
            .and_then(|()| rename(self.0))
            .and_then(|_| sync_folder(folder_of(path)))
            .with_context(|| format!("cannot write `{}`", path.display()))
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Runs `write`, and sends the file to the disk as it grows. The sync at its end is then short.
pub fn syncing_meanwhile<'f, T>(
    file: &'f File,
    write: impl FnOnce(&'f File) -> Result<T>,
) -> Result<T> {
    const PORTION: u64 = 16 << 20;
    let (writing, ended) = channel::<()>();
    let sync = move || {
        let mut synced = 0;
        while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
            let length = file.metadata()?.len();
            if length >= synced + PORTION {
                file.sync_data()?;
                synced = length;
            }
        }
        io::Result::Ok(())
    };
    let (written, synced) = both(
        || {
            let _writing = writing;
            write(file)
        },
        sync,
    );
    // Linux reports a failed write to one sync only.
    synced.context("cannot write to the disk").and(written)
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

/// Gives `path` this content, and leaves it untouched if it has it already.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    if host::read_if_present(path)?.is_some_and(|old| old == content) {
        return Ok(());
    }
    fs_err::create_dir_all(folder_of(path))?;
    let mut draft = Draft::new(folder_of(path), WRITABLE)?;
    draft.write_all(content)?;
    draft.commit(path)
}

/// The name of the file that tells backup programs, and `path` sources, to leave a folder out.
pub const CACHE_TAG: &str = "CACHEDIR.TAG";

pub fn mark_as_cache(folder: &Path) -> Result<()> {
    let tag = folder.join(CACHE_TAG);
    if tag.exists() {
        Ok(())
    } else {
        write(&tag, b"Signature: 8a477f597d28d172789f06886806bc55\n")
    }
}

/// Deletes the drafts of writers that were killed.
pub fn sweep(folder: &Path) -> Result<()> {
    for name in host::list(folder)? {
        let path = folder.join(&name);
        if name.as_encoded_bytes().starts_with(PREFIX.as_bytes()) && is_abandoned(&path) {
            // Another sweeper may be first, or the draft may be another user's.
            std::fs::remove_file(path).ok();
        }
    }
    Ok(())
}

/// Whether a file or folder that its maker locks has lost its maker.
pub fn is_abandoned(path: &Path) -> bool {
    host::age(path).is_some_and(|age| age > GRACE)
        && File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
}
