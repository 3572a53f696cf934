//! Reads the names and the contents of wheel files.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use bstr::ByteSlice;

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

/// Returns a name for each file that a wheel installs. Two files that go to one place have one name.
pub fn wheel_files(wheel: &Path) -> Result<BTreeSet<Vec<u8>>> {
    let mut archive = zip::ZipArchive::new(fs_err::File::open(wheel)?)
        .with_context(|| format!("cannot read `{}`", wheel.display()))?;
    let mut files = BTreeSet::new();
    for number in 0..archive.len() {
        let path = archive.by_index_raw(number)?.name_raw().to_vec();
        if path.ends_with(b".dist-info/entry_points.txt") {
            let entry_points = std::io::read_to_string(archive.by_index(number)?)?;
            files.extend(commands(&entry_points).map(|name| format!("/bin/{name}").into_bytes()));
        }
        if !path.ends_with(b"/") {
            files.insert(destination(&path));
        }
    }
    Ok(files)
}

/// The result is relative to `site-packages`, or, if it starts with a slash, to Python's prefix.
fn destination(path: &[u8]) -> Vec<u8> {
    match path.splitn_str(3, "/").collect::<Vec<_>>()[..] {
        [folder, scheme, rest] if folder.ends_with(b".data") => match scheme {
            b"purelib" | b"platlib" => rest.into(),
            b"scripts" => [b"/bin/", rest].concat(),
            b"data" => match rest.split_once_str("/site-packages/") {
                Some((_, module)) => module.into(),
                None => [b"/", rest].concat(),
            },
            _ => path.into(),
        },
        _ => path.into(),
    }
}

/// The names of the programs that an installer writes for these entry points.
fn commands(entry_points: &str) -> impl Iterator<Item = &str> {
    let mut section = "";
    entry_points.lines().map(str::trim).filter_map(move |line| {
        if line.starts_with('[') {
            section = line;
        }
        let (name, _) = line.split_once('=')?;
        ["[console_scripts]", "[gui_scripts]"].contains(&section).then_some(name.trim())
    })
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn files_are_named_by_where_they_are_installed() {
        let wheel = tempfile::NamedTempFile::new().unwrap();
        let mut archive = zip::ZipWriter::new(wheel.as_file());
        for path in [
            "plain.py",
            "a-1.data/purelib/pure.py",
            "a-1.data/platlib/lib/native.so",
            "a-1.data/scripts/script",
            "a-1.data/data/share/file",
            "a-1.dist-info/entry_points.txt",
        ] {
            archive.start_file(path, zip::write::SimpleFileOptions::default()).unwrap();
        }
        write!(archive, "[console_scripts]\r\ntool = a:main [extra]\r\n[pytest11]\r\nplugin = a")
            .unwrap();
        archive.finish().unwrap();
        let files = bstr::join(" ", wheel_files(wheel.path()).unwrap());
        assert_eq!(
            files.as_bstr(),
            "/bin/script /bin/tool /share/file a-1.dist-info/entry_points.txt lib/native.so plain.py pure.py"
        );
    }
}
