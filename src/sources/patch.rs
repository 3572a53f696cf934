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
    // git and quilt put a folder of their own in front of each path. A patch whose paths exist as
    // they are written has no such prefix, as with `patch -p0`.
    let exists_unstripped = |file: &FilePatch<'_, [u8]>| match file.operation() {
        FileOperation::Modify { modified: path, .. } | FileOperation::Delete(path) => {
            path_in(folder, &normalize(path)).exists()
        }
        FileOperation::Create(path) => {
            let (parent, _) = split(path);
            path_in(folder, &normalize(parent)).exists()
        }
        FileOperation::Rename { .. } | FileOperation::Copy { .. } => false,
    };
    let has_prefix = !files.iter().any(exists_unstripped);
    files.iter().try_for_each(|file| apply_to_file(file, folder, has_prefix))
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
    fn new(patch: &FilePatch<'_, [u8]>, folder: &Path, has_prefix: bool) -> Self {
        let unstripped = |path: &[u8]| path_in(folder, &normalize(path));
        let stripped = |path: &[u8]| match path.split_once_str("/") {
            Some((_, rest)) if has_prefix => unstripped(rest),
            _ => unstripped(path),
        };
        let hunks = patch.patch().as_text().map_or(&[][..], |text| text.hunks());
        let starts_empty = matches!(hunks, [only] if only.old_range().is_empty());
        let (old, new, keeps_old) = match patch.operation() {
            FileOperation::Create(path) => (None, Some(stripped(path)), false),
            FileOperation::Delete(path) => (Some(stripped(path)), None, false),
            FileOperation::Modify { original, modified } => {
                let modified = stripped(modified);
                if modified.exists() {
                    (Some(modified.clone()), Some(modified), true)
                } else if starts_empty {
                    // `diff -N` writes a new file as a change to an empty one.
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

fn apply_to_file(patch: &FilePatch<'_, [u8]>, folder: &Path, has_prefix: bool) -> Result<()> {
    let paths = Paths::new(patch, folder, has_prefix);
    let relative =
        paths.old.iter().chain(&paths.new).find_map(|path| path.strip_prefix(folder).ok());
    let name = relative.unwrap_or(folder).display();
    let modes = [patch.old_mode(), patch.new_mode()];
    ensure!(
        modes.iter().all(|mode| !matches!(mode, Some(FileMode::Symlink | FileMode::Gitlink))),
        "it changes the link `{name}`; do that in the script"
    );
    let (old, mut meta) = match &paths.old {
        Some(path) => {
            let metadata =
                path.metadata().with_context(|| format!("the source has no `{name}`"))?;
            // The file keeps its time, or else make would regenerate what is shipped beside it.
            let mtime = metadata.mtime().try_into().unwrap_or(EPOCH);
            (fs_err::read(path)?, Meta { mtime, ..Meta::new(metadata.mode()) })
        }
        None if paths.new.as_deref().is_some_and(Path::exists) => {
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
        fs_err::remove_file(path)?;
    }
    if let Some(path) = &paths.new {
        if let Some(mode) = patch.new_mode() {
            meta.mode = if *mode == FileMode::Executable { 0o755 } else { 0o644 };
        }
        fs_err::create_dir_all(path.with_file_name(""))?;
        fs_err::write(path, new)?;
        set_meta(path, meta)?;
    }
    Ok(())
}
