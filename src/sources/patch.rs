//! Applies a patch to a source. It runs inside the sandbox, and needs no `patch` program there.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bstr::ByteSlice;
use diffy::patch_set::{FileMode, FileOperation, FilePatch, ParseOptions, PatchKind, PatchSet};

use crate::base::image_path::{normalize, split};
use crate::format::tree::{EPOCH, Meta};
use crate::storage::scratch::{at, set_meta};

/// A hunk may have moved, and its context must match exactly.
pub fn apply(patch: &[u8], folder: &Path) -> Result<()> {
    // An editor may have given the patch other line ends than its sources have.
    let patch = patch.strip_prefix(b"\xef\xbb\xbf").unwrap_or(patch);
    let is_crlf =
        patch.lines_with_terminator().any(|it| it.starts_with(b"@@") && it.ends_with(b"\r\n"));
    let patch = if is_crlf { patch.replace("\r\n", "\n") } else { patch.into() };
    let is_git_s = patch.lines().any(|line| line.starts_with(b"diff --git "));
    let options = if is_git_s { ParseOptions::gitdiff() } else { ParseOptions::unidiff() };
    let files: Result<Vec<_>, _> = PatchSet::parse_bytes(&patch, options).collect();
    let files = files.context("it is not a unified diff")?;
    let parsed: usize =
        files.iter().filter_map(|it| it.patch().as_text()).map(|it| it.hunks().len()).sum();
    ensure!(
        parsed == patch.lines().filter(|line| line.starts_with(b"@@ -")).count(),
        "some of its hunks cannot be read; it may mix git's form with the plain one"
    );
    // git and quilt put a folder of their own in front of each path. Without one, it is for `-p0`.
    let lacks_prefix = |file: &FilePatch<'_, [u8]>| match file.operation() {
        FileOperation::Modify { modified: path, .. } | FileOperation::Delete(path) => {
            at(folder, &normalize(path)).exists()
        }
        FileOperation::Create(path) => at(folder, &normalize(split(path).0)).exists(),
        FileOperation::Rename { .. } | FileOperation::Copy { .. } => false,
    };
    let has_prefix = !files.iter().any(lacks_prefix);
    files.iter().try_for_each(|file| apply_to_file(file, folder, has_prefix))
}

fn apply_to_file(patch: &FilePatch<'_, [u8]>, folder: &Path, has_prefix: bool) -> Result<()> {
    let plain = |path: &[u8]| at(folder, &normalize(path));
    let prefixed = |path: &[u8]| {
        plain(path.split_once_str("/").filter(|_| has_prefix).map_or(path, |it| it.1))
    };
    // `diff -N` writes a new file as a change of an empty one.
    let hunks = patch.patch().as_text().map_or(&[][..], |text| text.hunks());
    let starts_empty = matches!(hunks, [only] if only.old_range().is_empty());
    let (from, to, keeps_old): (Option<PathBuf>, _, _) = match patch.operation() {
        FileOperation::Create(path) => (None, Some(prefixed(path)), false),
        FileOperation::Delete(path) => (Some(prefixed(path)), None, false),
        FileOperation::Modify { modified, .. } if starts_empty && !prefixed(modified).exists() => {
            (None, Some(prefixed(modified)), false)
        }
        FileOperation::Modify { original, modified } => {
            let path =
                Some(prefixed(modified)).filter(|it| it.exists()).unwrap_or(prefixed(original));
            (Some(path.clone()), Some(path), true)
        }
        FileOperation::Rename { from, to } => (Some(plain(from)), Some(plain(to)), false),
        FileOperation::Copy { from, to } => (Some(plain(from)), Some(plain(to)), true),
    };
    let name = from
        .iter()
        .chain(&to)
        .find_map(|it| it.strip_prefix(folder).ok())
        .unwrap_or(folder)
        .display();
    let modes = [patch.old_mode(), patch.new_mode()];
    ensure!(
        modes.iter().all(|it| !matches!(it, Some(FileMode::Symlink | FileMode::Gitlink))),
        "it changes the link `{name}`; do that in the script"
    );
    let (old, mut meta) = match &from {
        Some(path) => {
            let found = path.metadata().with_context(|| format!("the source has no `{name}`"))?;
            // With a new time, make would regenerate what is shipped beside it.
            (
                fs_err::read(path)?,
                Meta {
                    mtime: found.mtime().try_into().unwrap_or(EPOCH),
                    ..Meta::new(found.mode())
                },
            )
        }
        None if to.as_ref().is_some_and(|it| it.exists()) => bail!("`{name}` is there already"),
        None => (Vec::new(), Meta::new(0o644)),
    };
    let new = match patch.patch() {
        PatchKind::Binary(binary) => binary.apply(&old).with_context(|| format!("in `{name}`"))?,
        PatchKind::Text(text) => match diffy::apply_bytes(&old, text) {
            Ok(new) => new,
            Err(_) if diffy::apply_bytes(&old, &text.reverse()).is_ok() => {
                bail!("`{name}` has this change already")
            }
            Err(error) => bail!("`{name}` has other lines than it expects: {error}"),
        },
    };
    from.iter().filter(|_| !keeps_old).try_for_each(fs_err::remove_file)?;
    if let Some(path) = to {
        meta.mode = patch
            .new_mode()
            .map_or(meta.mode, |it| if *it == FileMode::Executable { 0o755 } else { 0o644 });
        fs_err::create_dir_all(path.with_file_name(""))?;
        fs_err::write(&path, new)?;
        set_meta(&path, meta)?;
    }
    Ok(())
}
