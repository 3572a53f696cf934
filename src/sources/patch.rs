//! Applies a patch to a source. It runs inside the sandbox, and needs no `patch` program there.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use diffy::patch_set::{FileMode, FileOperation, FilePatch, ParseOptions, PatchKind, PatchSet};

use crate::base::image_path::{normalize, split};
use crate::format::tree::{EPOCH, Meta};
use crate::storage::scratch::{path_in, set_meta};

/// The source has the patch's change already.
#[derive(Debug)]
pub struct AlreadyApplied(String);

impl fmt::Display for AlreadyApplied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Applies `patch` to the files in `folder`. A hunk may have moved, but its context must match
/// exactly.
pub fn apply(patch: &[u8], folder: &Path) -> Result<()> {
    // An editor may have given the patch other line ends than its sources have.
    let patch = patch.strip_prefix(b"\xef\xbb\xbf").unwrap_or(patch);
    let is_crlf = patch
        .lines_with_terminator()
        .any(|line| line.starts_with(b"@@") && line.ends_with(b"\r\n"));
    let patch = if is_crlf { patch.replace("\r\n", "\n") } else { patch.into() };
    let is_git_diff = patch.lines().any(|line| line.starts_with(b"diff --git "));
    let options = if is_git_diff { ParseOptions::gitdiff() } else { ParseOptions::unidiff() };
    let files: Result<Vec<_>, _> = PatchSet::parse_bytes(&patch, options).collect();
    let files = files.context("it is not a unified diff")?;
    let parsed_hunks: usize =
        files.iter().filter_map(|file| file.patch().as_text()).map(|text| text.hunks().len()).sum();
    ensure!(
        parsed_hunks == patch.lines().filter(|line| line.starts_with(b"@@ -")).count(),
        "some of its hunks cannot be read; it may mix git's form with the plain one"
    );
    stage_at_right_depth(&files, folder)?.write()
}

/// git and quilt put a folder of their own in front of each path, so `-p1` is tried first. The paths
/// count as they are written, as with `-p0`, only if that cannot apply.
fn stage_at_right_depth(files: &[FilePatch<'_, [u8]>], folder: &Path) -> Result<Changes> {
    let stage = |has_prefix| {
        let mut changes = Changes::default();
        for file in files {
            stage_file(file, folder, has_prefix, &mut changes)?;
        }
        Ok(changes)
    };
    let exists = |path: &[u8]| path_in(folder, &normalize(path)).exists();
    let mut fits_as_written = false;
    let mut adds_file_as_written = false;
    for file in files {
        let (path, may_be_new) = match file.operation() {
            FileOperation::Modify { original, modified } => {
                if original.starts_with(b"a/") && modified.starts_with(b"b/") {
                    return stage(true);
                }
                (modified, original == modified && starts_empty(file))
            }
            FileOperation::Create(path) => (path, !path.starts_with(b"b/")),
            FileOperation::Delete(path) => (path, false),
            FileOperation::Rename { .. } | FileOperation::Copy { .. } => continue,
        };
        if !path.contains(&b'/') {
            return stage(false);
        }
        let (parent, _) = split(path);
        fits_as_written |= exists(path);
        adds_file_as_written |= may_be_new && exists(parent);
    }
    if adds_file_as_written {
        // A new file applies at any depth, so only its folder can tell which is meant.
        stage(false)
    } else if fits_as_written {
        stage(true).or_else(|_| stage(false))
    } else {
        stage(true)
    }
}

/// `diff -N` writes a new file as a change to an empty one.
fn starts_empty(patch: &FilePatch<'_, [u8]>) -> bool {
    let hunks = patch.patch().as_text().map_or(&[][..], |text| text.hunks());
    matches!(hunks, [only] if only.old_range().is_empty())
}

/// What a patch has done so far: each file's new content, or `None` if it is removed. Nothing is
/// written until the whole patch is known to apply.
#[derive(Default)]
struct Changes(Vec<(PathBuf, Option<PatchedFile>)>);

type PatchedFile = (Vec<u8>, Meta);

impl Changes {
    fn exists(&self, path: &Path) -> bool {
        let latest = self.0.iter().rfind(|(changed, _)| changed == path);
        latest.map_or_else(|| path.exists(), |(_, file)| file.is_some())
    }

    fn read(&self, path: &Path) -> Result<Option<PatchedFile>> {
        if let Some((_, file)) = self.0.iter().rfind(|(changed, _)| changed == path) {
            return Ok(file.clone());
        }
        let Ok(metadata) = path.metadata() else { return Ok(None) };
        // The file keeps its time, or else make would regenerate what is shipped beside it.
        let mtime = metadata.mtime().try_into().unwrap_or(EPOCH);
        Ok(Some((fs_err::read(path)?, Meta { mtime, ..Meta::new(metadata.mode()) })))
    }

    fn write(self) -> Result<()> {
        for (path, file) in self.0 {
            let Some((content, meta)) = file else {
                fs_err::remove_file(path)?;
                continue;
            };
            fs_err::create_dir_all(path.with_file_name(""))?;
            fs_err::write(&path, content)?;
            set_meta(&path, meta)?;
        }
        Ok(())
    }
}

/// The paths on disk that the patch of one file reads and writes.
struct Paths {
    /// This is `None` if the patch creates the file.
    old: Option<PathBuf>,
    /// This is `None` if the patch deletes the file.
    new: Option<PathBuf>,
    keeps_old: bool,
}

impl Paths {
    fn new(
        patch: &FilePatch<'_, [u8]>,
        folder: &Path,
        has_prefix: bool,
        changes: &Changes,
    ) -> Self {
        let unstripped = |path: &[u8]| path_in(folder, &normalize(path));
        let stripped = |path: &[u8]| match path.split_once_str("/") {
            Some((_, rest)) if has_prefix => unstripped(rest),
            _ => unstripped(path),
        };
        let (old, new, keeps_old) = match patch.operation() {
            FileOperation::Create(path) => (None, Some(stripped(path)), false),
            FileOperation::Delete(path) => (Some(stripped(path)), None, false),
            FileOperation::Modify { original, modified } => {
                let modified = stripped(modified);
                if changes.exists(&modified) {
                    (Some(modified.clone()), Some(modified), true)
                } else if starts_empty(patch) {
                    (None, Some(modified), false)
                } else {
                    (Some(stripped(original)), Some(stripped(original)), true)
                }
            }
            FileOperation::Rename { from, to } => {
                (Some(unstripped(from)), Some(unstripped(to)), false)
            }
            FileOperation::Copy { from, to } => {
                (Some(unstripped(from)), Some(unstripped(to)), true)
            }
        };
        Self { old, new, keeps_old }
    }
}

fn stage_file(
    patch: &FilePatch<'_, [u8]>,
    folder: &Path,
    has_prefix: bool,
    changes: &mut Changes,
) -> Result<()> {
    let paths = Paths::new(patch, folder, has_prefix, changes);
    let relative =
        paths.old.iter().chain(&paths.new).find_map(|path| path.strip_prefix(folder).ok());
    let name = relative.unwrap_or(folder).display();
    let modes = [patch.old_mode(), patch.new_mode()];
    ensure!(
        modes.iter().all(|mode| !matches!(mode, Some(FileMode::Symlink | FileMode::Gitlink))),
        "it changes the link `{name}`; do that in the script"
    );
    let (old, mut meta) = match &paths.old {
        Some(path) => changes.read(path)?.with_context(|| format!("the source has no `{name}`"))?,
        None if paths.new.as_deref().is_some_and(|path| changes.exists(path)) => {
            bail!(AlreadyApplied(format!("`{name}` is there already")))
        }
        None => (Vec::new(), Meta::new(0o644)),
    };
    let new = match patch.patch() {
        PatchKind::Binary(binary) => binary.apply(&old).with_context(|| format!("in `{name}`"))?,
        PatchKind::Text(text) => match diffy::apply_bytes(&old, text) {
            Ok(new) => new,
            Err(_) if diffy::apply_bytes(&old, &text.reverse()).is_ok() => {
                bail!(AlreadyApplied(format!("`{name}` has this change already")))
            }
            Err(error) => bail!("`{name}` has other lines than it expects: {error}"),
        },
    };
    if let Some(path) = &paths.old
        && !paths.keeps_old
    {
        changes.0.push((path.clone(), None));
    }
    if let Some(path) = &paths.new {
        if let Some(mode) = patch.new_mode() {
            meta.mode = if *mode == FileMode::Executable { 0o755 } else { 0o644 };
        }
        changes.0.push((path.clone(), Some((new, meta))));
    }
    Ok(())
}
