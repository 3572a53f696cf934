//! Keeps the image that a batch script was written for, so that a later `make` does not change the job.
//!
//! A pin is a hard link in `.imgbuild/jobs/ID/`, beside the image. It takes no space until the image is
//! replaced.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use rustix::fs::{Access, access};

use super::record_file::{STATE_FOLDER, create_state_folder};
use crate::base::digest::Digest;
use crate::base::event::{Event, Observer};
use crate::system::atomic_file::{self, AtomicFile, parent_folder};
use crate::system::host;

const PINS: &str = "jobs";
/// Each `job` replaces this file, which renews the time of the pin's folder.
const LAST_USED: &str = ".last-used";
/// Nothing says when a script has been submitted for the last time, so a pin outlasts any queue.
const MAX_AGE: Duration = Duration::from_hours(30 * 24);
/// Pins that take less space than this are not worth a note.
const MIN_REPORTED_BYTES: u64 = 1_000_000_000;

/// Returns the path of the pinned copy, or `None` if this user cannot write beside `image`.
/// `content` is the digest of a file, or the identity of a layout.
pub fn pin(image: &Path, content: Digest, observer: &dyn Observer) -> Result<Option<PathBuf>> {
    // A hard link cannot leave the file system on which the image really is.
    let image = if image.is_symlink() { &fs_err::canonicalize(image)? } else { image };
    let out = parent_folder(image);
    let state = out.join(STATE_FOLDER);
    let folders = [&state.join(PINS), &state, out];
    let nearest = folders.into_iter().find(|folder| folder.is_dir());
    let is_writable = nearest.is_some_and(|folder| access(folder, Access::WRITE_OK).is_ok());
    let Some(name) = image.file_name().filter(|_| is_writable) else { return Ok(None) };
    let user = rustix::process::geteuid().as_raw();
    let id = Digest::from_value(&(content, name, user)).short();
    let folder = create_state_folder(out)?.join(PINS).join(id);
    fs_err::create_dir_all(&folder)?;
    AtomicFile::new(&folder, atomic_file::WRITABLE)?.commit(&folder.join(LAST_USED))?;
    let pinned = folder.join(name);
    let link =
        if image.is_dir() { link_tree(image, &pinned) } else { relink(image, &pinned, content) };
    link.with_context(|| format!("cannot keep `{}` for the job", image.display()))?;
    remove_old(out, observer)?;
    Ok(Some(pinned))
}

/// Removes the copy that [`pin`] returned.
pub fn unpin(pinned: &Path) -> Result<()> {
    Ok(fs_err::remove_dir_all(parent_folder(pinned))?)
}

/// Makes `to` the file `from` again. An earlier pin may have been written to, or be a second copy by now.
fn relink(from: &Path, to: &Path, content: Digest) -> Result<()> {
    let Ok(pinned) = to.metadata() else { return link_tree(from, to) };
    if pinned.ino() == fs_err::metadata(from)?.ino() {
        return Ok(());
    }
    if let Ok(link) = atomic_file::link_temporary(from, parent_folder(to)) {
        return Ok(fs_err::rename(&link, to)?);
    }
    if Digest::from_reader(fs_err::File::open(to)?)?.0 != content {
        fs_err::remove_file(to)?;
    }
    link_tree(from, to)
}

/// Links what `to` lacks, or copies it where the file system has no hard links.
fn link_tree(from: &Path, to: &Path) -> Result<()> {
    if from.is_dir() {
        fs_err::create_dir_all(to)?;
        for name in atomic_file::list_finished(from)? {
            link_tree(&from.join(&name), &to.join(&name))?;
        }
    } else if !to.exists() {
        if let Ok(link) = atomic_file::link_temporary(from, parent_folder(to)) {
            return Ok(fs_err::rename(&link, to)?);
        }
        let copy = AtomicFile::beside(to, fs_err::metadata(from)?.mode() & 0o777)?;
        io::copy(&mut fs_err::File::open(from)?.file(), &mut copy.file())?;
        copy.commit(to)?;
    }
    Ok(())
}

/// Removes this user's expired pins from the folder `out`, and says so if the others take much space.
pub fn remove_old(out: &Path, observer: &dyn Observer) -> Result<()> {
    let all = out.join(STATE_FOLDER).join(PINS);
    let mut held = 0;
    for id in host::list(&all)? {
        let folder = all.join(id);
        if access(&folder, Access::WRITE_OK).is_err() {
            continue;
        }
        if host::age(&folder).is_none_or(|age| age <= MAX_AGE) {
            for name in host::list(&folder)? {
                let metadata = folder.join(name).metadata().ok();
                held += metadata.filter(|file| file.nlink() == 1).map_or(0, |file| file.len());
            }
        } else if let Err(error) = fs_err::remove_dir_all(&folder)
            && error.kind() != io::ErrorKind::NotFound
        {
            observer.notify(Event::Warning(&error.to_string()));
        }
    }
    if held >= MIN_REPORTED_BYTES {
        observer.notify(Event::Note(&format!(
            "Older images for batch scripts take {} in {}; delete that folder once their jobs have run",
            ByteSize(held).display().si(),
            all.display()
        )));
    }
    Ok(())
}
