//! Paths inside an image. They are bytes, and have no leading slash.

use bstr::{BStr, BString, ByteSlice};

pub fn join(folder: &[u8], name: &[u8]) -> BString {
    if folder.is_empty() { name.into() } else { [folder, name].join(&b'/').into() }
}

/// Splits a path into its folder and its last component.
pub fn split(path: &[u8]) -> (&BStr, &BStr) {
    let (folder, name) = path.rsplit_once_str("/").unwrap_or((b"", path));
    (folder.as_bstr(), name.as_bstr())
}

/// Whether `path` lies strictly inside `folder`.
pub fn is_inside(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.starts_with(b"/"))
}

/// Removes empty components, `.` and `..`. `..` stops at the root, so no path can leave it.
pub fn normalize(path: &[u8]) -> BString {
    let mut components = Vec::new();
    for component in path.split_str("/") {
        match component {
            b"" | b"." => {}
            b".." => drop(components.pop()),
            name => components.push(name),
        }
    }
    components.join(&b'/').into()
}
