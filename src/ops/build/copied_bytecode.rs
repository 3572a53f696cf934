//! Finds the `.pyc` files that a script copied or moved together with their sources.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use rayon::prelude::*;

use crate::base::digest::Digest;
use crate::base::image_path::{join, split};
use crate::format::tree::{EPOCH, Kind, Node, Tree};
use crate::storage::scratch::at;

/// Those of `caches` that, with their one of `sources`, have the bytes of such a pair in `before`. They
/// are as valid in `upper` as they were there: Python mends the file name in the code as it imports.
pub fn find<'a>(
    upper: &Path,
    before: &Tree,
    caches: &[&'a BString],
    sources: &[&BString],
) -> Result<Vec<&'a BString>> {
    let sources = BTreeSet::from_iter(sources.iter().copied());
    let pairs = caches.iter().filter_map(|&cache| Some((*sources.get(&source_of(cache)?)?, cache)));
    let pairs = Vec::from_iter(pairs);
    if pairs.is_empty() {
        return Ok(Vec::new());
    }
    let known = known_pairs(before);
    let digest =
        |path: &BString| anyhow::Ok(Digest::of_reader(fs_err::File::open(at(upper, path))?)?.0);
    let copied = pairs.into_par_iter().map(|(source, cache)| {
        Ok(known.contains(&(digest(source)?, digest(cache)?)).then_some(cache))
    });
    copied.filter_map(Result::transpose).collect()
}

/// The digests of each source that has the fixed time, and of each of its `.pyc` files.
fn known_pairs(tree: &Tree) -> BTreeSet<(Digest, Digest)> {
    let digest = |node: &Node| match node.kind {
        Kind::File { digest, .. } if node.meta.mtime == EPOCH => Some(digest),
        _ => None,
    };
    let pair = |(path, node): (BString, &Node)| {
        Some((digest(tree.get(source_of(&path)?)?)?, digest(node)?))
    };
    tree.walk().filter_map(pair).collect()
}

/// `a/m.py` for `a/__pycache__/m.TAG.pyc` and `a/__pycache__/m.TAG.opt-N.pyc`.
fn source_of(cache: &[u8]) -> Option<BString> {
    let (folder, name) = split(cache.strip_suffix(b".pyc")?);
    let (package, folder) = split(folder);
    let (module, tag) = name.split_once_str(".")?;
    let is_plain = tag.split_once_str(".").is_none_or(|(_, level)| level.starts_with(b"opt-"));
    (folder == "__pycache__" && is_plain).then(|| join(package, &[module, b".py"].concat()))
}
