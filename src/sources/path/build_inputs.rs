//! What a package's build sees of its folder. The less that is, the fewer edits make it run again.

use std::path::Path;

use bstr::ByteSlice;

use super::Listing;
use crate::base::image_path::{join, split};
use crate::recipe::spec::Skeleton;

/// It stops a build that runs it, and the build's script looks for its words in all that was made.
pub const STUB: &str = "raise ImportError(\"imgbuild-left-this-module-out: \" + __file__)\n";

/// No compiler reads these: documents, settings of experiments, job scripts and data.
const UNCOMPILED_ENDINGS: [&str; 22] = [
    "ckpt",
    "csv",
    "gif",
    "ipynb",
    "jpg",
    "json",
    "jsonl",
    "lock",
    "log",
    "md",
    "npy",
    "npz",
    "pdf",
    "png",
    "pt",
    "rst",
    "safetensors",
    "sbatch",
    "slurm",
    "svg",
    "yaml",
    "yml",
];

pub enum Part {
    Whole,
    Stub,
    Absent,
}

pub fn part(skeleton: &Skeleton, path: &[u8], place: &Path, listing: &Listing) -> Part {
    let (folder, name) = split(path);
    let ending = name.rsplit_str(".").next().unwrap_or_default();
    if skeleton.reads.contains(&*path.to_str_lossy()) || place.is_symlink() {
        Part::Whole
    } else if name.ends_with(b".py") {
        // A backend finds packages by their folders. So a new module beside others compiles nothing.
        let start = if folder.is_empty() { Vec::new() } else { [folder.as_bytes(), b"/"].concat() };
        let mut inside = listing.range(bstr::BString::from(start)..).map(|(other, _)| other);
        let first = inside.find(|other| split(other).0 == folder && other.ends_with(b".py"));
        let marker = join(folder, b"__init__.py");
        let is_marker = if listing.contains_key(&marker) {
            marker == path
        } else {
            first.is_some_and(|first| first == path)
        };
        if is_marker && !folder.is_empty() || !skeleton.is_compiled {
            Part::Stub
        } else {
            Part::Absent
        }
    } else if skeleton.is_compiled
        && !path.starts_with(b"specs/")
        && !UNCOMPILED_ENDINGS.iter().any(|known| known.as_bytes() == ending)
    {
        Part::Whole
    } else {
        Part::Absent
    }
}
