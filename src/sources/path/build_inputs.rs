//! Decides which files of its folder a package's build sees. The fewer it sees, the fewer edits
//! cause a rebuild.

use std::path::Path;

use bstr::{BString, ByteSlice};

use super::Listing;
use crate::base::image_path::{join, split};
use crate::recipe::spec::StubRules;

/// The content of a module that is left out. It stops a build that imports the module, and the
/// build's script searches the outputs for its text.
pub const STUB: &str = "raise ImportError(\"imgbuild-left-this-module-out: \" + __file__)\n";

/// No compiler reads these files: documents, settings of experiments, job scripts and data.
const UNCOMPILED_EXTENSIONS: [&str; 22] = [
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

/// How a file appears to a build.
pub enum Inclusion {
    Whole,
    /// The file has [`STUB`] in place of its content.
    Stub,
    Absent,
}

pub fn inclusion(
    stub_rules: &StubRules,
    path: &[u8],
    disk_path: &Path,
    listing: &Listing,
) -> Inclusion {
    let (_, name) = split(path);
    let extension = name.rsplit_str(".").next().unwrap_or_default();
    if stub_rules.reads.contains(&*path.to_str_lossy()) || disk_path.is_symlink() {
        Inclusion::Whole
    } else if name.ends_with(b".py") {
        if !stub_rules.is_compiled || marks_package(path, listing) {
            Inclusion::Stub
        } else {
            Inclusion::Absent
        }
    } else if stub_rules.is_compiled
        && !path.starts_with(b"specs/")
        && !UNCOMPILED_EXTENSIONS.iter().any(|known| known.as_bytes() == extension)
    {
        Inclusion::Whole
    } else {
        Inclusion::Absent
    }
}

/// Whether `module` is its folder's `__init__.py`, or the first module of a folder with none.
/// A backend finds packages by their folders, so one module is enough, and adding another one
/// compiles nothing.
fn marks_package(module: &[u8], listing: &Listing) -> bool {
    let (folder, _) = split(module);
    if folder.is_empty() {
        return false;
    }
    let init = join(folder, b"__init__.py");
    if listing.contains_key(&init) {
        return init == module;
    }
    let start = BString::from([folder.as_bytes(), b"/"].concat());
    let first = listing.range(start..).map(|(path, _)| path).find(|path| {
        let (parent, name) = split(path);
        parent == folder && name.ends_with(b".py")
    });
    first.is_some_and(|first| first == module)
}
