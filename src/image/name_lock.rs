//! Lets one command at a time write under a name, also on a file system that has no locks.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use anyhow::{Context, Result};

use super::outputs::Outputs;
use super::record_file::create_state_folder;
use crate::base::event::{Event, Observer};
use crate::system::host;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// A marker that has not been renewed for this long was left by a command that was killed.
const MAX_MARKER_AGE: Duration = Duration::from_mins(1);

/// The name is free again once this is dropped.
pub struct NameLock {
    _file: File,
    _marker: Option<Marker>,
}

impl Outputs<'_> {
    /// Waits until no other command writes under this name.
    pub fn lock(&self, observer: &dyn Observer) -> Result<NameLock> {
        create_state_folder(self.folder)?;
        let path = self.state_file("lock");
        // A colleague's lock file may be read-only, which is enough on a local disk.
        let file = (fs_err::OpenOptions::new().append(true).create(true).open(&path))
            .or_else(|error| fs_err::File::open(&path).map_err(|_| error))?
            .into_file();
        let on_wait = || {
            let note = format!("Waiting for another command that writes `{}`", self.name);
            observer.notify(Event::Note(&note));
        };
        let marker = match file.try_lock() {
            Ok(()) => None,
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock().with_context(|| format!("cannot lock `{}`", path.display()))?;
                None
            }
            Err(TryLockError::Error(_)) => Some(Marker::create(self.state_file("busy"), on_wait)?),
        };
        Ok(NameLock { _file: file, _marker: marker })
    }
}

/// A file that only one command can create, and whose time that command keeps renewing.
struct Marker {
    path: PathBuf,
    file: File,
    /// Dropping this stops the thread that renews the time.
    _renewing: Sender<()>,
}

impl Marker {
    fn create(path: PathBuf, on_wait: impl FnOnce()) -> Result<Self> {
        let mut on_wait = Some(on_wait);
        let file = loop {
            match fs_err::File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => break created?.into_file(),
            }
            if is_abandoned(&path) {
                host::remove_if_present(&path)?;
                continue;
            }
            if let Some(on_wait) = on_wait.take() {
                on_wait();
            }
            std::thread::sleep(POLL_INTERVAL);
        };
        let (renewing, dropped) = channel();
        let renewed = file.try_clone()?;
        std::thread::spawn(move || {
            while dropped.recv_timeout(RENEWAL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // The next round tries again, long before the marker expires.
                renewed.set_modified(host::now()).ok();
            }
        });
        Ok(Self { path, file, _renewing: renewing })
    }
}

fn is_abandoned(marker: &Path) -> bool {
    // Opening a file makes NFS ask the server for its time.
    drop(File::open(marker));
    host::age(marker).is_some_and(|age| age > MAX_MARKER_AGE)
}

impl Drop for Marker {
    fn drop(&mut self) {
        // If this command was suspended for long, the marker is another's by now.
        if let (Ok(ours), Ok(found)) = (self.file.metadata(), self.path.metadata())
            && ours.ino() == found.ino()
        {
            // A marker that stays behind expires.
            std::fs::remove_file(&self.path).ok();
        }
    }
}
