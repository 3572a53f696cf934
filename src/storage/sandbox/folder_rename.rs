//! Lets a task rename a folder of a lower layer.
//!
//! An overlay in a user namespace refuses that with `EXDEV`, and a copied root allows it. So the folder
//! is moved into the upper layer first, and the task's own call then succeeds on both.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::rename;
use rustix::io::Errno;

use super::system_call::SystemCall;
use crate::storage::scratch::{set_mode, set_time};
use crate::system::host;

const TEMPORARY_NAME: &str = ".imgbuild-rename";

/// Prepares for a call of `rename`, `renameat` or `renameat2`.
#[expect(clippy::cast_possible_truncation, reason = "a descriptor is the low half of its argument")]
pub fn prepare(call: &SystemCall) -> Result<()> {
    let Some(memory) = call.memory() else { return Ok(()) };
    let [first, second, third, fourth, flags, _] = call.arguments;
    let paths = match call.number {
        libc::SYS_rename => [(libc::AT_FDCWD, first), (libc::AT_FDCWD, second)],
        _ => [(first as i32, second), (third as i32, fourth)],
    };
    let [Some(from), Some(to)] = paths.map(|(folder, address)| memory.path(folder, address)) else {
        return Ok(());
    };
    copy_up(&from, &to)?;
    if call.number == libc::SYS_renameat2 && flags & u64::from(libc::RENAME_EXCHANGE) != 0 {
        copy_up(&to, &from)?;
    }
    Ok(())
}

/// Does nothing unless `folder` is a folder, and both it and `destination` are on the root's mount.
fn copy_up(folder: &Path, destination: &Path) -> Result<()> {
    // Without a slash at its end, a link to a folder is not followed.
    let Ok(metadata) = folder.components().as_path().symlink_metadata() else { return Ok(()) };
    let device = |path: &Path| Some(path.metadata().ok()?.dev());
    if !metadata.is_dir()
        || device(Path::new("/")) != Some(metadata.dev())
        || destination.parent().and_then(device) != Some(metadata.dev())
    {
        return Ok(());
    }
    let Ok(folder) = folder.canonicalize() else { return Ok(()) };
    let temporary = folder.with_file_name(TEMPORARY_NAME);
    let copy_up = || {
        match rename(&folder, &temporary) {
            Ok(()) => {}
            Err(Errno::XDEV) if folder.parent().is_some() => move_entries(&folder, &temporary)?,
            // The task's own call fails in the same way.
            Err(_) => return Ok(()),
        }
        anyhow::Ok(rename(&temporary, &folder)?)
    };
    copy_up().with_context(|| format!("cannot rename `{}`", folder.display()))
}

fn move_entries(from: &Path, to: &Path) -> Result<()> {
    let metadata = fs_err::metadata(from)?;
    fs_err::create_dir(to)?;
    for name in host::list(from)? {
        match rename(from.join(&name), to.join(&name)) {
            Err(Errno::XDEV) => move_entries(&from.join(&name), &to.join(&name))?,
            moved => moved?,
        }
    }
    set_mode(to, metadata.mode())?;
    set_time(to, metadata.mtime().try_into().unwrap_or_default())?;
    Ok(fs_err::remove_dir(from)?)
}
