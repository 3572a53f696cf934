//! Reports binaries that are damaged, and files that could not be read.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Error, Result};
use bstr::{BStr, ByteSlice};

use super::finding::{Finding, Level};
use crate::base::byte_range::Corrupt;
use crate::format::binary::BinaryInfo;
use crate::format::blob::Damaged;
use crate::image::Files;
use crate::recipe::spec::Check;

pub fn check(files: &Files) -> impl Iterator<Item = Finding> {
    let binaries = files.binaries.iter();
    binaries.filter_map(|(path, binary_info)| check_binary(files, path.as_bstr(), binary_info))
}

/// Reports the files that the other checks have had to do without, so it must run after them.
pub fn check_unreadable(files: &Files) -> Result<Vec<Finding>> {
    let mut findings = BTreeMap::new();
    // A finding names its package, and the list of that package's files may be unreadable too.
    let mut unreadable = files.take_unreadable();
    while !unreadable.is_empty() {
        for (path, error) in unreadable {
            // That is a fault of the store, and not of the image.
            if error.is::<Damaged>() {
                return Err(error);
            }
            let finding = describe_unreadable(files, path.as_bstr(), &error);
            findings.insert(path, finding);
        }
        unreadable = files.take_unreadable();
    }
    Ok(findings.into_values().collect())
}

fn describe_unreadable(files: &Files, path: &BStr, error: &Error) -> Finding {
    let kind = error.downcast_ref().map(io::Error::kind);
    if kind == Some(io::ErrorKind::PermissionDenied) {
        let remedy = "ask its owner to check it, or to open it";
        return Finding::new(
            files,
            Level::NotChecked,
            Check::Permissions,
            path,
            "is closed to you",
            remedy,
        );
    }
    let level = if error.is::<Corrupt>() { Level::Error } else { Level::NotChecked };
    let message = format!("cannot be read: {error:#}");
    Finding::new(files, level, Check::Damaged, path, message, "build or fetch it again")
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
