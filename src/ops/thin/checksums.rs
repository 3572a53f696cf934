//! Keeps the hashes that pip, dpkg and conda list true, after the files that they describe have changed.

use std::io::{self, Write};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bstr::{BStr, ByteSlice};
use md5::{Digest as _, Md5};
use serde::{Deserialize, Serialize};

use crate::base::byte_range::ByteRange;
use crate::base::digest::{Digest, Hashing};
use crate::base::edit::{self, Edit};
use crate::base::image_path::split;
use crate::format::blob::{BLOCK_SIZE, EditedFile};

/// The old and the new text of a hash. Both have one length, so a list keeps its size.
#[derive(Clone, Serialize, Deserialize)]
pub struct ChangedHash {
    old: String,
    new: String,
}

pub fn is_list(path: &BStr) -> bool {
    let (folder, name) = split(path);
    name == "RECORD" && folder.ends_with(b".dist-info")
        || name.ends_with(b".md5sums") && folder == "var/lib/dpkg/info"
        || name.ends_with(b".json") && folder.ends_with(b"conda-meta")
}

/// Returns the edits that put the new hashes into `list`.
pub fn mend(list: &[u8], changes: &[ChangedHash]) -> Vec<Edit> {
    let mut edits = Vec::new();
    for ChangedHash { old, new } in changes {
        edits.extend(list.find_iter(old).map(|at| Edit::bytes(at as u64, new.as_bytes())));
    }
    // Two copies of one file give each change twice.
    edits.sort_by_key(|edit| edit.offset);
    edits.dedup_by(|next, previous| next.offset < previous.end());
    edits
}

/// Hashes the file at `path` before and after `edits`, in each way that a list may state.
pub fn hash(
    path: &BStr,
    file: ByteRange<'_>,
    edits: Vec<Edit>,
) -> Result<(EditedFile, Vec<ChangedHash>)> {
    // MD5 is slow, and dpkg installs nothing there.
    let needs_md5 = !path.contains_str("/site-packages/");
    let mut hashes = [(); 2].map(|()| (Hashing::new(io::sink()), Md5::new()));
    let mut update = |version: usize, piece: &[u8]| {
        let (sha256, md5) = &mut hashes[version];
        if needs_md5 {
            md5.update(piece);
        }
        sha256.write_all(piece)
    };
    for offset in (0..file.len).step_by(8 * BLOCK_SIZE) {
        let mut piece = file.skip(offset)?.head(8 * BLOCK_SIZE as u64)?;
        update(0, &piece)?;
        edit::apply(&edits, file, offset, &mut piece)?;
        update(1, &piece)?;
    }
    let [old, new] = hashes.map(|(sha256, md5)| (sha256.digest_and_size().0, md5.finalize()));
    let texts = |(sha256, md5): (Digest, md5::digest::Output<Md5>)| {
        let texts = [sha256.hex(), BASE64_URL_SAFE_NO_PAD.encode(sha256.bytes())];
        texts.into_iter().chain(needs_md5.then(|| hex::encode(md5)))
    };
    let changes = texts(old).zip(texts(new)).map(|(old, new)| ChangedHash { old, new });
    Ok((EditedFile { edits, digest: new.0 }, changes.collect()))
}
