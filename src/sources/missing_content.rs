//! Finds the entries of a source whose content the script will not get: links that leave the source,
//! and Git LFS pointers.

use bstr::{BString, ByteSlice};

use crate::base::diagnostic::quoted_list;
use crate::base::image_path::split;

const LFS_POINTER_START: &[u8] = b"version https://git-lfs.";
const MAX_PATHS_SHOWN: usize = 3;

#[derive(Default)]
pub struct MissingContent {
    links: Vec<BString>,
    pointers: Vec<BString>,
}

impl MissingContent {
    /// Whether a file of this size has to be read. A pointer is a version, a hash and a size.
    pub fn may_be_pointer(size: u64) -> bool {
        (120..=200).contains(&size)
    }

    pub fn check_file(&mut self, path: &[u8], content: &[u8]) {
        if content.starts_with(LFS_POINTER_START) {
            self.pointers.push(path.into());
        }
    }

    pub fn check_link(&mut self, path: &[u8], target: &[u8]) {
        let (folder, _) = split(path);
        let mut components = folder.split_str("/").chain(target.split_str("/"));
        let depth = components.try_fold(0_usize, |depth, component| match component {
            b"" | b"." => Some(depth),
            b".." => depth.checked_sub(1),
            _ => Some(depth + 1),
        });
        if depth.is_none() || target.starts_with(b"/") {
            self.links.push(path.into());
        }
    }

    /// `source` is what the warnings call the source.
    pub fn warnings(&self, source: &str) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.links.is_empty() {
            warnings.push(format!(
                "the source `{source}` has links that lead out of it, to files that it does not \
                 bring: {}; make each target a source of its own",
                short_list(&self.links)
            ));
        }
        if !self.pointers.is_empty() {
            warnings.push(format!(
                "the source `{source}` has Git LFS pointers in place of files: {}; \
                 run `git lfs pull` in a checkout, and name that as a `path`",
                short_list(&self.pointers)
            ));
        }
        warnings
    }
}

/// Names the first few paths, and counts the rest.
pub fn short_list(paths: &[BString]) -> String {
    let shown = quoted_list(paths.iter().take(MAX_PATHS_SHOWN));
    match paths.len().saturating_sub(MAX_PATHS_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
