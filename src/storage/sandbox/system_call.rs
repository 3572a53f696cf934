//! A system call that waits for the supervisor, and the memory that its arguments point to.
#![expect(unsafe_code, reason = "writing to another process has no safe form")]

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// No path is longer, and no option that matters here.
const MAX_STRING_SIZE: usize = 4096;

pub struct SystemCall {
    pub process: i32,
    pub number: i64,
    pub arguments: [u64; 6],
}

/// The memory of the calling process. A read gives `None` for a bad address, which the kernel will
/// report to that process.
pub struct Memory {
    process: i32,
    file: File,
}

impl SystemCall {
    /// Returns `None` if the process has ended, or is imgbuild's own.
    pub fn memory(&self) -> Option<Memory> {
        let file = File::open(format!("/proc/{}/mem", self.process)).ok()?;
        Some(Memory { process: self.process, file })
    }
}

impl Memory {
    pub fn string(&self, address: u64) -> Option<Vec<u8>> {
        let mut buffer = [0; MAX_STRING_SIZE];
        let size = self.file.read_at(&mut buffer, address).ok()?;
        Some(CStr::from_bytes_until_nul(&buffer[..size]).ok()?.to_bytes().into())
    }

    /// The pointers of a list that ends with a null pointer, such as `argv`.
    pub fn pointers(&self, address: u64) -> impl Iterator<Item = u64> {
        (address..u64::MAX).step_by(size_of::<u64>()).map_while(|address| {
            let mut pointer = [0; size_of::<u64>()];
            self.file.read_exact_at(&mut pointer, address).ok()?;
            Some(u64::from_ne_bytes(pointer)).filter(|pointer| *pointer != 0)
        })
    }

    /// Reads a path that is relative to the descriptor `folder`, as in `renameat`, and returns one
    /// by which the supervisor reaches the same file.
    pub fn path(&self, folder: i32, address: u64) -> Option<PathBuf> {
        let path = self.string(address)?;
        let start = match folder {
            _ if path.starts_with(b"/") => "root".into(),
            libc::AT_FDCWD => "cwd".into(),
            _ => format!("fd/{folder}"),
        };
        let path = [format!("/proc/{}/{start}/", self.process).as_bytes(), &path].concat();
        Some(OsStr::from_bytes(&path).into())
    }

    /// Overwrites a string with one that is no longer, even in read-only memory.
    pub fn write_string(&self, address: u64, text: &CStr) -> io::Result<()> {
        for (address, &byte) in (address..).zip(text.to_bytes_with_nul()) {
            let mut word = [0; 8];
            let start = address & !7;
            self.file.read_exact_at(&mut word, start)?;
            word[usize::from(address.to_le_bytes()[0] & 7)] = byte;
            let word = u64::from_ne_bytes(word);
            // SAFETY: the address is in another process, and the data is a number.
            if unsafe { libc::ptrace(libc::PTRACE_POKEDATA, self.process, start, word) } != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }
}
