//! Finds the `.pyc` files that a script copied or moved together with their sources.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use rayon::prelude::*;

use crate::base::digest::Digest;
use crate::base::image_path::{join, split};
use crate::format::tree::{EPOCH, Kind, Node, Tree};
use crate::storage::scratch::path_in;

/// Returns the `.pyc` files that, together with their source, have the same bytes as a pair in `before`.
/// They are as valid in `upper` as they were there, since Python corrects the file name on import.
pub fn find<'a>(
    upper: &Path,
    before: &Tree,
    pyc_files: &[&'a BString],
    sources: &[&BString],
) -> Result<Vec<&'a BString>> {
    let sources: BTreeSet<_> = sources.iter().copied().collect();
    let pairs: Vec<_> =
        pyc_files.iter().filter_map(|&pyc| Some((*sources.get(&source_of(pyc)?)?, pyc))).collect();
    if pairs.is_empty() {
        return Ok(Vec::new());
    }
    let known = known_pairs(before);
    let digest = |path: &BString| {
        let (digest, _) = Digest::from_reader(fs_err::File::open(path_in(upper, path))?)?;
        anyhow::Ok(digest)
    };
    let copied = pairs
        .into_par_iter()
        .map(|(source, pyc)| Ok(known.contains(&(digest(source)?, digest(pyc)?)).then_some(pyc)));
    copied.filter_map(Result::transpose).collect()
}

/// The digests of each source and `.pyc` file that belong together, if both have the fixed time.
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

/// Returns `a/m.py` for `a/__pycache__/m.TAG.pyc` and `a/__pycache__/m.TAG.opt-N.pyc`.
fn source_of(pyc: &[u8]) -> Option<BString> {
    let (folder, name) = split(pyc.strip_suffix(b".pyc")?);
    let (package, folder) = split(folder);
    let (module, tag) = name.split_once_str(".")?;
    let is_plain = tag.split_once_str(".").is_none_or(|(_, level)| level.starts_with(b"opt-"));
    (folder == "__pycache__" && is_plain).then(|| join(package, &[module, b".py"].concat()))
}
