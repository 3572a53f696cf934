//! Reads the names and the contents of wheel files.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};

use super::metadata::normalize_version;
use crate::recipe::spec::Ecosystem;

/// Returns the normalized package name in a wheel's file name.
pub fn wheel_name(wheel: &Path) -> String {
    Ecosystem::Pypi.package_name(&file_name_part(wheel, 0))
}

/// Returns the normalized version in a wheel's file name.
pub fn wheel_version(wheel: &Path) -> String {
    normalize_version(&file_name_part(wheel, 1))
}

fn file_name_part(wheel: &Path, number: usize) -> String {
    let file_name = wheel.file_name().unwrap_or_default().to_string_lossy();
    file_name.split('-').nth(number).unwrap_or_default().into()
}

/// Returns the paths of the files in a wheel.
pub fn wheel_files(wheel: &Path) -> Result<BTreeSet<Vec<u8>>> {
    let mut archive = zip::ZipArchive::new(fs_err::File::open(wheel)?)
        .with_context(|| format!("cannot read `{}`", wheel.display()))?;
    let mut files = BTreeSet::new();
    for number in 0..archive.len() {
        let member = archive.by_index_raw(number)?;
        if member.is_file() {
            files.insert(member.name_raw().to_vec());
        }
    }
    Ok(files)
}

/// Orders compatible wheels as pip does. The wheel for this exact Python is the greatest, and after
/// that the one for the newest platform.
pub fn tag_priority(file_name: &str) -> impl Ord + use<> {
    let mut tags = file_name.trim_end_matches(".whl").rsplit('-');
    let platform = tags.next().unwrap_or_default();
    let abi = tags.next().unwrap_or_default();
    let python = tags.next().unwrap_or_default();
    let leading_number =
        |text: &str| text.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
    let glibc = platform.split("manylinux_2_").skip(1).filter_map(leading_number).max();
    (
        abi.starts_with("cp"),
        abi == "abi3",
        python.strip_prefix("cp3").and_then(leading_number),
        platform != "any",
        glibc,
        file_name.to_owned(),
    )
}
