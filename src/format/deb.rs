//! Opens the two archives inside a `.deb` file.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Result, bail};

use super::compression::decompress;

/// Calls `read` with the tar archive in `deb` whose name starts with `prefix`.
pub fn with_member(
    deb: &Path,
    prefix: &str,
    read: impl FnOnce(tar::Archive<Box<dyn Read + '_>>) -> Result<()>,
) -> Result<()> {
    let mut archive = ar::Archive::new(fs_err::File::open(deb)?);
    while let Some(member) = archive.next_entry().transpose()? {
        if member.header().identifier().starts_with(prefix.as_bytes()) {
            return read(tar::Archive::new(decompress(BufReader::new(member))?));
        }
    }
    bail!("it has no `{prefix}`")
}
