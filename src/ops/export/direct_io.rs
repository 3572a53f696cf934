//! Writes a large file past the page cache, which costs more to fill than the disk takes to write.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstatfs};

pub struct DirectWriter<'f> {
    file: &'f File,
    offset: u64,
}

impl<'f> DirectWriter<'f> {
    /// The cache is bypassed only on a local disk: over a network, each write would wait for its answer.
    pub fn new(file: &'f File) -> Self {
        let local_types = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC];
        let is_local = fstatfs(file).is_ok_and(|status| local_types.contains(&status.f_type));
        let writer = Self { file, offset: 0 };
        writer.bypass_cache(is_local);
        writer
    }

    /// Falls back to ordinary writes once the address or the length of `bytes` is not aligned to a page.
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

    fn bypass_cache(&self, enabled: bool) {
        if let Ok(mut flags) = fcntl_getfl(self.file) {
            flags.set(OFlags::DIRECT, enabled);
            fcntl_setfl(self.file, flags).ok();
        }
    }
}

impl Drop for DirectWriter<'_> {
    fn drop(&mut self) {
        self.bypass_cache(false);
    }
}
