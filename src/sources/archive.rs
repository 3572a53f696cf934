//! Unpacks a source that is one file. It runs inside the sandbox, where no entry can reach the host.

use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result};

use crate::format::compression::decompress;
use crate::format::tree::{EPOCH, Meta};
use crate::storage::scratch::{make_folder, set_meta, set_time};
use crate::system::host;

const TAR_ENDINGS: [&str; 9] =
    [".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".tzst"];

/// Makes `folder` hold what `file` does. An archive loses its top folder if it has just one. Any other
/// file is put there as it is, under `name`.
pub fn unpack(file: &Path, name: &str, folder: &Path) -> Result<()> {
    let lower = name.to_lowercase();
    let has_ending = |endings: &[&str]| endings.iter().any(|ending| lower.ends_with(ending));
    let staged = folder.with_file_name(".unpacking");
    let mut source = fs_err::File::open(file)?;
    make_folder(&staged, 0o755)?;
    let unpacked = if has_ending(&TAR_ENDINGS) || holds_tar(file) {
        let mut archive = tar::Archive::new(decompress(BufReader::new(source))?);
        archive.unpack(&staged).map_err(Into::into).and_then(|()| settle_times(&staged, false))
    } else if has_ending(&[".zip"]) {
        let extracted = zip::ZipArchive::new(source).and_then(|mut zip| zip.extract(&staged));
        extracted.map_err(Into::into).and_then(|()| settle_times(&staged, true))
    } else {
        io::copy(&mut source, &mut fs_err::File::create(staged.join(name))?)?;
        let is_executable = std::os::unix::fs::MetadataExt::mode(&source.metadata()?) & 0o100 != 0;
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

/// Forges serve archives at addresses with no ending.
fn holds_tar(file: &Path) -> bool {
    let mut header = [0; 512];
    let read = |file| decompress(BufReader::new(file))?.read_exact(&mut header);
    std::fs::File::open(file).and_then(read).is_ok() && header[257..].starts_with(b"ustar")
}

/// Takes the time of unpacking off everything. A tar's files keep their own, which make relies on.
fn settle_times(path: &Path, of_files: bool) -> Result<()> {
    let found = fs_err::symlink_metadata(path)?;
    if found.is_dir() {
        host::list(path)?.iter().try_for_each(|name| settle_times(&path.join(name), of_files))?;
    }
    if of_files || !found.is_file() {
        set_time(path, EPOCH)?;
    }
    Ok(())
}
