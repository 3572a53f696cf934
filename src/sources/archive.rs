//! Unpacks a source that is one file. It runs inside the sandbox, where no entry can reach the
//! host.

use std::fs::FileType;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use ignore::WalkBuilder;

use crate::format::compression::decompress;
use crate::format::tree::{EPOCH, Meta};
use crate::storage::scratch::{make_folder, set_meta, set_time};
use crate::system::host;

const TAR_EXTENSIONS: [&str; 9] =
    [".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst"];

/// Unpacks `file`, whose original name is `name`, into the new `folder`. An archive loses its top
/// folder if it has just one. Any other file is copied as it is.
pub fn unpack(file: &Path, name: &str, folder: &Path) -> Result<()> {
    let lowercase = name.to_lowercase();
    let has_extension =
        |extensions: &[&str]| extensions.iter().any(|extension| lowercase.ends_with(extension));
    let staged = folder.with_file_name(".unpacking");
    let mut source = fs_err::File::open(file)?;
    make_folder(&staged, 0o755)?;
    let unpacked = if has_extension(&TAR_EXTENSIONS) || is_tar(file) {
        unpack_tar(decompress(BufReader::new(source))?, &staged)
    } else if has_extension(&[".zip"]) {
        unpack_zip(source, &staged)
    } else {
        io::copy(&mut source, &mut fs_err::File::create(staged.join(name))?)?;
        let is_executable = source.metadata()?.mode() & 0o100 != 0;
        set_meta(&staged.join(name), Meta::new(if is_executable { 0o755 } else { 0o644 }))?;
        Ok(set_time(&staged, EPOCH)?)
    };
    unpacked.with_context(|| format!("cannot unpack `{name}`"))?;

    match &host::list(&staged)?[..] {
        [top] if fs_err::symlink_metadata(staged.join(top))?.is_dir() => {
            fs_err::rename(staged.join(top), folder)?;
            Ok(fs_err::remove_dir(staged)?)
        }
        _ => Ok(fs_err::rename(staged, folder)?),
    }
}

/// Recognizes a tar by its content, since git forges serve archives at URLs with no extension.
fn is_tar(file: &Path) -> bool {
    let mut header = [0; 512];
    let read = |file| decompress(BufReader::new(file))?.read_exact(&mut header);
    std::fs::File::open(file).and_then(read).is_ok() && header[257..].starts_with(b"ustar")
}

fn unpack_tar(tar: impl Read, folder: &Path) -> Result<()> {
    tar::Archive::new(tar).unpack(folder)?;
    // Regular files keep the times from the archive, which make relies on.
    reset_times(folder, |kind| !kind.is_file())
}

fn unpack_zip(zip: fs_err::File, folder: &Path) -> Result<()> {
    zip::ZipArchive::new(zip)?.extract(folder)?;
    reset_times(folder, |_| true)
}

/// Gives a fixed time to each entry whose type `is_selected`, so the time of unpacking is not kept.
fn reset_times(folder: &Path, is_selected: impl Fn(FileType) -> bool) -> Result<()> {
    // The walk ends first, because reading a folder changes its access time.
    let walk = WalkBuilder::new(folder).standard_filters(false).build();
    for entry in walk.collect::<Result<Vec<_>, _>>()? {
        if entry.file_type().is_some_and(&is_selected) {
            set_time(entry.path(), EPOCH)?;
        }
    }
    Ok(())
}
