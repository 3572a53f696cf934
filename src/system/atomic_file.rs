//! Files that appear whole or not at all: write, sync, rename.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, OFlags};
use tempfile::{Builder, TempPath};

use crate::base::parallel::join;
use crate::system::host;

/// The name of every temporary file starts with this.
pub const TEMP_PREFIX: &str = ".imgbuild-draft-";
/// A file that is still being written is called `NAME@NODE`.
pub const NODE_SEPARATOR: char = '@';
/// Where no lock shows whether a writer is alive, it counts as alive for as long as any job may
/// run.
const MAX_JOB_DURATION: Duration = Duration::from_hours(7 * 24);
const OPEN_FILES: &str = "/proc/self/fd";
/// A temporary file is locked just after it is created, so a younger one may not be locked yet.
const LOCK_GRACE_PERIOD: Duration = Duration::from_secs(10);

pub const READ_ONLY: u32 = 0o444;
pub const WRITABLE: u32 = 0o666;
pub const EXECUTABLE: u32 = 0o777;

/// A file being written. Dropping it deletes it. Where the file system allows, it has no name until
/// it is whole, so that a kill leaves nothing either.
pub struct AtomicFile {
    file: File,
    name: Option<TempPath>,
    folder: PathBuf,
}

impl AtomicFile {
    /// Creates a temporary file in `folder`. The umask narrows `mode`.
    pub fn new(folder: &Path, mode: u32) -> Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let (file, name) = match rustix::fs::open(folder, flags, mode.into()) {
            Ok(file) if Path::new(OPEN_FILES).exists() => (file.into(), None),
            _ => {
                let (file, name) = named_temp_file(folder, Permissions::from_mode(mode))
                    .with_context(|| cannot_write_in(folder))?;
                (file, Some(name))
            }
        };
        // The lock only tells `sweep` that the writer lives. Some file systems have none.
        file.try_lock().ok();
        Ok(Self { file, name, folder: folder.into() })
    }

    /// Creates a temporary file in the folder of `path`, a file of the user's. It also creates that
    /// folder, and deletes stale temporary files from it.
    pub fn beside(path: &Path, mode: u32) -> Result<Self> {
        fs_err::create_dir_all(parent_folder(path))?;
        remove_stale_temp_files(parent_folder(path))?;
        Self::new(parent_folder(path), mode)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// A path by which this process can open the file again.
    pub fn path(&self) -> PathBuf {
        match &self.name {
            Some(name) => name.to_path_buf(),
            None => format!("{OPEN_FILES}/{}", self.file.as_raw_fd()).into(),
        }
    }

    /// Runs `write` on the file, and syncs the file in the background as it grows.
    pub fn write_with<'f, T>(&'f self, write: impl FnOnce(&'f File) -> Result<T>) -> Result<T> {
        write_with_background_sync(&self.file, &self.folder, write)
    }

    pub fn commit(self, path: &Path) -> Result<()> {
        self.sync_and_rename(path, |name| Ok(name.persist(path)?))
    }

    /// Leaves a file that is already there, so the first writer wins.
    pub fn commit_unless_present(self, path: &Path) -> Result<()> {
        self.sync_and_rename(path, |name| match name.persist_noclobber(path) {
            // The file system has neither hard links nor an exclusive rename.
            Err(failed) if !path.exists() => Ok(failed.path.persist(path)?),
            _ => Ok(()),
        })
    }

    fn sync_and_rename(
        mut self,
        path: &Path,
        rename: impl FnOnce(TempPath) -> io::Result<()>,
    ) -> Result<()> {
        let commit = || {
            self.file.sync_all()?;
            let name = match self.name.take() {
                Some(name) => name,
                None => self.link_or_copy()?,
            };
            rename(name)?;
            sync_folder(parent_folder(path))
        };
        commit().with_context(|| format!("cannot write `{}`", path.display()))
    }

    /// Gives an unnamed file a temporary name. Where linking fails, it copies the file.
    fn link_or_copy(&mut self) -> io::Result<TempPath> {
        link_temporary(&self.path(), &self.folder).or_else(|_| {
            let (mut copy, name) =
                named_temp_file(&self.folder, self.file.metadata()?.permissions())?;
            copy.set_permissions(self.file.metadata()?.permissions())?;
            self.file.rewind()?;
            io::copy(&mut self.file, &mut copy)?;
            copy.sync_all().map(|()| name)
        })
    }
}

fn cannot_write_in(folder: &Path) -> String {
    format!("cannot write in `{}`", folder.display())
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn named_temp_file(folder: &Path, mode: Permissions) -> io::Result<(File, TempPath)> {
    Ok(Builder::new()
        .prefix(TEMP_PREFIX)
        .suffix(&node_suffix())
        .permissions(mode)
        .tempfile_in(folder)?
        .into_parts())
}

/// Hard-links `file` to a temporary name in `folder`. The link is deleted unless it is persisted.
pub fn link_temporary(file: &Path, folder: &Path) -> io::Result<TempPath> {
    let link = |name: &Path| Ok(rustix::fs::linkat(CWD, file, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    Ok(Builder::new()
        .prefix(TEMP_PREFIX)
        .suffix(&node_suffix())
        .make_in(folder, link)?
        .into_temp_path())
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", cannot_write_in(&self.folder)))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Runs `write`, and syncs the file in the background as it grows, so that the final sync is short.
pub fn write_with_background_sync<'f, T>(
    file: &'f File,
    folder: &Path,
    write: impl FnOnce(&'f File) -> Result<T>,
) -> Result<T> {
    const SYNC_INTERVAL_BYTES: u64 = 16 << 20;
    let (writing, ended) = channel::<()>();
    let sync = move || {
        let mut synced = 0;
        while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
            let length = file.metadata()?.len();
            if length >= synced + SYNC_INTERVAL_BYTES {
                file.sync_data()?;
                synced = length;
            }
        }
        io::Result::Ok(())
    };
    let (written, synced) = join(
        || {
            // Dropping the sender stops the syncing thread.
            let _writing = writing;
            write(file)
        },
        sync,
    );
    // Linux reports a failed write to one sync only.
    synced.with_context(|| cannot_write_in(folder))?;
    written.map_err(|error| {
        let is_disk_full =
            error.chain().filter_map(|cause| cause.downcast_ref()).any(is_out_of_space);
        if is_disk_full { error.context(cannot_write_in(folder)) } else { error }
    })
}

pub fn parent_folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}

/// Writes `content` to `path` atomically. A file that already has this content is left untouched.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    if host::read_if_present(path)?.is_some_and(|old| old == content) {
        return Ok(());
    }
    fs_err::create_dir_all(parent_folder(path))?;
    let mut file = AtomicFile::new(parent_folder(path), WRITABLE)?;
    file.write_all(content)?;
    file.commit(path)
}

fn is_temporary(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(TEMP_PREFIX.as_bytes())
}

/// Lists a folder without its temporary files, and without the names that NFS gives to deleted
/// files that are still open.
pub fn list_finished(folder: &Path) -> io::Result<Vec<OsString>> {
    let is_finished =
        |name: &OsString| !is_temporary(name) && !name.as_encoded_bytes().starts_with(b".nfs");
    Ok(host::list(folder)?.into_iter().filter(is_finished).collect())
}

/// Deletes the temporary files of writers that were killed.
pub fn remove_stale_temp_files(folder: &Path) -> Result<()> {
    for name in host::list(folder)? {
        let path = folder.join(&name);
        if is_temporary(&name) && !may_have_writer(&path) {
            // Another process may delete it first, or the file may be another user's.
            std::fs::remove_file(path).ok();
        }
    }
    Ok(())
}

pub fn node_suffix() -> String {
    format!("{NODE_SEPARATOR}{}", host::node_name())
}

/// Whether a process may still be writing `path`. Some cluster file systems show a lock only on the
/// node that holds it, so the lock counts only for this node's files.
pub fn may_have_writer(path: &Path) -> bool {
    let was_killed = path.to_string_lossy().ends_with(&node_suffix()) && is_abandoned(path);
    !was_killed && host::age(path).is_none_or(|age| age < MAX_JOB_DURATION)
}

/// Whether the process that created and locked this file or folder is gone.
pub fn is_abandoned(path: &Path) -> bool {
    host::age(path).is_some_and(|age| age > LOCK_GRACE_PERIOD)
        && File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
}
