//! A file's mode, owner and time. What imgbuild makes belongs to root, and has one fixed time.

use serde::{Deserialize, Serialize};

/// The time of every file that imgbuild makes: 1980-01-02. Zip cannot store a local time before
/// 1980, and the spare day covers every time zone.
pub const EPOCH: u32 = 315_619_200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    /// Permission, set-id and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u32,
}

impl Meta {
    /// Returns metadata with root as the owner and [`EPOCH`] as the time. Any file type bits in `mode`
    /// are dropped.
    pub const fn new(mode: u32) -> Self {
        Self { mode: (mode & 0o7777) as u16, uid: 0, gid: 0, mtime: EPOCH }
    }
}
