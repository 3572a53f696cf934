//! Scratch: node-local space for what can always be remade.
//!
//! ```text
//! imgbuild-UID/group-GID/v1/HOST/BOOT/
//!     trees/HEX    a step's output, unpacked
//!     work/NAME    a running step, locked by its builder
//!     failed/HEX   a failed step, kept for `imgbuild shell`
//!     builds/HEX   the `/build` of a script's last run, kept for `--resume`
//!     images/HEX   the SIF of a reference that `imgbuild run` was given
//!     indexes/     what the solvers downloaded
//! ```
//!
//! Nothing here is synced. A crash could leave it wrong, so nothing outlives a boot.

mod files;
mod integrity;
mod overlay_changes;
mod prune;
mod unpack;

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, Metadata};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};

pub use files::{
    confined_path, make_folder, make_whiteout, path_in, remove_tree, set_meta, set_mode, set_time,
};
pub use overlay_changes::OverlayChanges;

use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::parallel::lock;
use crate::format::blob::BlobStack;
use crate::format::tree::Meta;
use crate::storage::store::{Output, Store};
use crate::system::host;

const FORMAT: &str = "v1";
/// This file in a tool's folder has the folder's [`fingerprint`] from when it was unpacked.
const FINGERPRINT_FILE: &str = ".files";

pub struct Scratch {
    root: PathBuf,
    /// The root, with a shared lock that keeps `cache gc` out.
    handle: File,
    /// Whether this process has already found each tree intact.
    verified: Mutex<BTreeMap<Digest, Arc<Mutex<bool>>>>,
}

/// A private folder. Dropping it deletes it.
pub struct WorkFolder {
    pub path: PathBuf,
    _lock: File,
}

impl WorkFolder {
    pub fn move_to(&self, path: &Path) -> Result<()> {
        remove_tree(path)?;
        Ok(fs_err::rename(&self.path, path)?)
    }
}

impl Drop for WorkFolder {
    fn drop(&mut self) {
        // What is left is swept by a later run.
        remove_tree(&self.path).ok();
    }
}

impl Scratch {
    pub fn open(folder: &Path) -> Result<Self> {
        let scratch = Self::open_without_cleanup(folder)?;
        scratch.sweep();
        Ok(scratch)
    }

    /// Opens the scratch space without removing what earlier boots and killed commands have left.
    pub fn open_without_cleanup(folder: &Path) -> Result<Self> {
        Self::prepare(folder).with_context(|| {
            Diagnostic::failure("cannot open the scratch space")
                .hint("set `IMGBUILD_SCRATCH` to a folder on a local disk that you can write to")
        })
    }

    fn prepare(folder: &Path) -> Result<Self> {
        let node = private_folder(folder)?.join(FORMAT).join(host::node_name());
        let boot = fs_err::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let root = node.join(boot.trim());
        for name in ["builds", "failed", "indexes", "trees", "work"] {
            fs_err::create_dir_all(root.join(name))?;
        }
        crate::system::cachedir_tag::create_in(&root)?;
        let handle = File::open(&root)?;
        // Without locks, nothing is pruned.
        handle.lock_shared().ok();
        Ok(Self { root, handle, verified: Mutex::default() })
    }

    pub fn work_folder(&self) -> Result<WorkFolder> {
        let path = tempfile::Builder::new().prefix("").tempdir_in(self.root.join("work"))?.keep();
        let folder = File::open(&path)?;
        // Without locks, nothing is swept.
        folder.try_lock().ok();
        Ok(WorkFolder { path, _lock: folder })
    }

    pub fn image_path(&self, identity: Digest) -> PathBuf {
        self.root.join("images").join(identity.hex())
    }

    pub fn failed_path(&self, identity: Digest) -> PathBuf {
        self.root.join("failed").join(identity.hex())
    }

    /// Returns the persistent `/build` folder with this identity, and its lock. Returns `None` if it
    /// cannot be locked, since another builder may then be using it.
    pub fn build_folder(&self, identity: Digest) -> Result<Option<(PathBuf, File)>> {
        let path = self.root.join("builds").join(identity.hex());
        fs_err::create_dir_all(&path)?;
        let folder = File::open(&path)?;
        // `cache gc` counts its age from now.
        folder.set_modified(host::now())?;
        Ok(folder.try_lock().is_ok().then_some((path, folder)))
    }

    pub fn index_folder(&self, identity: Digest) -> Result<PathBuf> {
        let folder = self.root.join("indexes").join(identity.short());
        fs_err::create_dir_all(&folder)?;
        Ok(folder)
    }

    /// Returns the folder of a tool. `unpack` fills it, unless an earlier call has.
    pub fn tool_folder(
        &self,
        identity: Digest,
        unpack: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.index_folder(identity)?.join("tools");
        // A cleaner of temporary folders may have taken some of its files.
        let recorded = std::fs::read_to_string(path.join(FINGERPRINT_FILE));
        if path.exists() && !recorded.is_ok_and(|recorded| recorded == fingerprint(&path)) {
            remove_tree(&path)?;
        }
        self.make_once(&path, |folder| {
            unpack(folder)?;
            Ok(fs_err::write(folder.join(FINGERPRINT_FILE), fingerprint(folder))?)
        })?;
        Ok(path)
    }

    /// Creates the folder at `path` atomically, unless it exists.
    fn make_once(&self, path: &Path, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        let work = self.work_folder()?;
        let staged = work.path.join("made");
        make(&staged)?;
        match fs_err::rename(staged, path) {
            // Another process may have been first.
            Err(_) if path.exists() => Ok(()),
            result => Ok(result?),
        }
    }

    pub fn tree_path(&self, output: &Output) -> PathBuf {
        self.root.join("trees").join(output.content_digest().hex())
    }

    /// Makes sure that `output` lies intact at its [`Self::tree_path`]. To save inflating them, files
    /// are moved from `just_built`, the folder that the output was packed from.
    pub fn unpack(&self, store: &Store, output: &Output, just_built: Option<&Path>) -> Result<()> {
        let path = self.tree_path(output);
        let verified = lock(&self.verified).entry(output.content_digest()).or_default().clone();
        let mut verified = lock(&verified);
        if *verified {
            return Ok(());
        }
        let hashes_all = store.distrusts_records();
        let open =
            |blob| if hashes_all { store.open_hashed_blob(blob) } else { store.open_blob(blob) };
        let stack = BlobStack::new(output.blobs.iter().map(open).collect::<Result<_>>()?)?;
        let whiteouts =
            if output.is_complete_image { Vec::new() } else { unpack::whiteouts(&stack) };
        // Cleaners of temporary folders delete old files one by one.
        if path.exists() && !integrity::is_intact(&path, &stack.tree, &whiteouts, hashes_all) {
            remove_tree(&path)?;
        }
        self.make_once(&path, |root| unpack::unpack(root, &stack, &whiteouts, just_built))
            .context("cannot unpack a layer")?;
        *verified = true;
        Ok(())
    }
}

/// Sums up the number, the sizes and the times of a tool's files.
fn fingerprint(folder: &Path) -> String {
    let measure = |file: &Metadata| {
        if file.is_file() { 1 + file.len() + file.mtime().unsigned_abs() } else { 1 }
    };
    let total = |path: &Path| prune::total(path, &measure);
    total(folder).saturating_sub(total(&folder.join(FINGERPRINT_FILE))).to_string()
}

/// Creates this user's folder inside a shared one, with nothing that new files would inherit.
pub fn private_folder(shared: &Path) -> Result<PathBuf> {
    let uid = rustix::process::geteuid();
    let gid = rustix::process::getegid();
    let path = shared.join(format!("imgbuild-{}", uid.as_raw()));
    fs_err::create_dir_all(shared)?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)
        .with_context(|| path.display().to_string())?;
    let metadata = fs_err::symlink_metadata(&path)?;
    ensure!(
        metadata.is_dir() && metadata.uid() == uid.as_raw(),
        "`{}` is not yours",
        path.display()
    );
    // A project's set-gid bit or default ACL would give files a group that the sandbox cannot map.
    rustix::fs::removexattr(&path, "system.posix_acl_default").ok();
    set_meta(&path, Meta::new(0o700))?;
    // Files keep their group when they are made, so each active group has a folder of its own.
    Ok(path.join(format!("group-{}", gid.as_raw())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tool_is_unpacked_again_only_if_its_files_have_changed() {
        let folder = tempfile::tempdir().unwrap();
        let scratch = Scratch::open(folder.path()).unwrap();
        let tool = |content: &str| {
            let unpack = |folder: &Path| {
                fs_err::create_dir(folder)?;
                Ok(fs_err::write(folder.join("tool"), content)?)
            };
            scratch.tool_folder(Digest::from_content(""), unpack).unwrap().join("tool")
        };
        let path = tool("first");
        assert_eq!(fs_err::read_to_string(tool("second")).unwrap(), "first");
        fs_err::write(path, "").unwrap();
        assert_eq!(fs_err::read_to_string(tool("third")).unwrap(), "third");
    }
}
