//! Records which files each command uses, so that `cache gc` knows their age and which are in use.
//!
//! A command writes a digest into its journal, and then looks for the collector's flag. The collector
//! raises the flag, and then reads the journals. So one of them sees the other, with no lock.

use std::collections::BTreeSet;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use super::group_sharing::Group;
use crate::base::digest::Digest;
use crate::base::parallel::lock;
use crate::system::{atomic_file, host};

const FOLDER: &str = "uses";
const FLAG: &str = "collecting";
/// How long the flag stays up at a time.
pub const MAX_PAUSE: Duration = Duration::from_secs(1);
/// A flag that stays up this long was left by a collector that was killed.
const STALE_FLAG_AGE: Duration = Duration::from_secs(10);

/// One command's list of digests. Its file is `NAME@NODE` while the command runs, and is then
/// renamed after its content.
pub struct Journal {
    path: PathBuf,
    flag: PathBuf,
    claims: Mutex<(File, BTreeSet<Digest>)>,
}

impl Journal {
    pub fn start(root: &Path, group: Group) -> io::Result<Self> {
        group.make_folder(&root.join(FOLDER))?;
        let suffix = atomic_file::node_suffix();
        let mut builder = tempfile::Builder::new();
        builder
            .prefix("")
            .suffix(&suffix)
            .permissions(Permissions::from_mode(atomic_file::WRITABLE));
        let (file, path) = builder.tempfile_in(root.join(FOLDER))?.keep()?;
        group.share(&file, atomic_file::WRITABLE);
        // Without locks, the journal of a killed command counts as running for longer.
        file.try_lock().ok();
        Ok(Self { path, flag: root.join(FLAG), claims: (file, BTreeSet::new()).into() })
    }

    pub fn claim(&self, digest: Digest) {
        let (file, claimed) = &mut *lock(&self.claims);
        // On a full disk the build fails by itself, with a better message.
        if claimed.insert(digest) && file.write_all(digest.bytes()).is_ok() {
            self.wait_for_collector();
        }
    }

    fn wait_for_collector(&self) {
        let raised_at = || self.flag.metadata().and_then(|metadata| metadata.modified()).ok();
        let first_seen = raised_at();
        let start = Instant::now();
        while first_seen.is_some() && raised_at() == first_seen {
            if start.elapsed() > STALE_FLAG_AGE {
                std::fs::remove_file(&self.flag).ok();
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // Commands that used the same files leave one record between them.
        let (_, claimed) = &*lock(&self.claims);
        let name = Digest::from_value(claimed).hex();
        std::fs::rename(&self.path, self.path.with_file_name(name)).ok();
    }
}

/// What one command used.
pub struct Record {
    pub path: PathBuf,
    pub time: SystemTime,
    pub is_running: bool,
    pub digests: Vec<Digest>,
}

pub fn read(root: &Path, include_ended: bool) -> io::Result<Vec<Record>> {
    let mut records = Vec::new();
    for name in host::list(&root.join(FOLDER))? {
        let path = root.join(FOLDER).join(&name);
        let is_running = name.to_string_lossy().contains(atomic_file::NODE_SEPARATOR)
            && atomic_file::may_have_writer(&path);
        if !is_running && !include_ended {
            continue;
        }
        // The command may have ended since it was listed.
        let Some(bytes) = host::read_if_present(&path)? else { continue };
        let Ok(time) = path.metadata().and_then(|metadata| metadata.modified()) else { continue };
        let (chunks, _) = bytes.as_chunks();
        let digests = chunks.iter().copied().map(Digest::from).collect();
        records.push(Record { path, time, is_running, digests });
    }
    Ok(records)
}

/// Calls `remove` with all that running commands have claimed. Meanwhile they claim no more,
/// so `remove` should return within [`MAX_PAUSE`].
pub fn with_claims_paused(
    root: &Path,
    remove: impl FnOnce(BTreeSet<Digest>) -> io::Result<()>,
) -> io::Result<()> {
    let flag = root.join(FLAG);
    host::remove_if_present(&flag)?;
    // Even an empty file needs an inode, and this may be run to make room for one.
    match fs_err::File::create(&flag) {
        Err(error) if !atomic_file::is_out_of_space(&error) => return Err(error),
        _ => {}
    }
    let running = read(root, false)?.into_iter();
    let result = remove(running.flat_map(|record| record.digests).collect());
    host::remove_if_present(&flag).and(result)
}
