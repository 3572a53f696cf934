//! Writes a large file past the page cache, which costs more to fill than the disk takes to write.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstatfs};

pub struct Direct<'f> {
    file: &'f File,
    offset: u64,
}

impl<'f> Direct<'f> {
    /// Only for a local disk: over a network, each write would wait for its answer.
    pub fn to(file: &'f File) -> Self {
        let local = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC];
        let direct = Self { file, offset: 0 };
        direct.bypass_cache(fstatfs(file).is_ok_and(|it| local.contains(&it.f_type)));
        direct
    }

    /// From the first bytes whose address or length is not aligned to a page, it writes in the usual way.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self.file.write_all_at(bytes, self.offset) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                self.bypass_cache(false);
                self.file.write_all_at(bytes, self.offset)?;
            }
            written => written?,
        }
        self.offset += bytes.len() as u64;
        Ok(())
    }

    fn bypass_cache(&self, is_wanted: bool) {
        if let Ok(mut flags) = fcntl_getfl(self.file) {
            flags.set(OFlags::DIRECT, is_wanted);
            fcntl_setfl(self.file, flags).ok();
        }
    }
}

impl Drop for Direct<'_> {
    fn drop(&mut self) {
        self.bypass_cache(false);
    }
}
