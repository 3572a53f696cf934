//! Reports binaries that are damaged, and files that could not be read.

use bstr::{BStr, ByteSlice};

use super::finding::{Finding, Level};
use crate::format::binary::BinaryInfo;
use crate::image::Files;
use crate::recipe::spec::Check;

pub fn check(files: &Files) -> impl Iterator<Item = Finding> {
    let unreadable = files.unreadable.iter().map(|path| {
        Finding::new(
            files,
            Level::NotChecked,
            Check::Permissions,
            path.as_bstr(),
            "is closed to you",
            "ask its owner to check it, or to open it",
        )
    });
    let binaries = files.binaries.iter();
    unreadable.chain(
        binaries.filter_map(|(path, binary_info)| check_binary(files, path.as_bstr(), binary_info)),
    )
}

fn check_binary(files: &Files, path: &BStr, binary_info: &BinaryInfo) -> Option<Finding> {
    if binary_info.is_opaque {
        return Some(Finding::new(
            files,
            Level::NotChecked,
            Check::MissingLibrary,
            path,
            "has no section headers",
            "try it, or take a copy that has them",
        ));
    }
    let damage = binary_info.damage.as_ref()?;
    // Packages and checkouts hold broken binaries for their own tests.
    let is_meant_to_run = files.is_one_file
        || path.contains_str(".so")
        || files.tree.get(path)?.meta.mode & 0o100 != 0;
    let level =
        if is_meant_to_run && !files.is_from_vendor(path) { Level::Error } else { Level::Warning };
    let message = format!("is damaged: {damage}");
    Some(Finding::new(files, level, Check::Damaged, path, message, "build or fetch it again"))
}
