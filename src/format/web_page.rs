//! Recognizes a web page that a server sent in place of a file, as many do to ask for a login.

use std::io::{self, Read};
use std::path::Path;

use bstr::ByteSlice;
use url::Url;

const SEARCHED_SIZE: u64 = 256 << 10;

/// Whether `download` is a web page, and not what `url` names.
pub fn is_in_place_of_file(url: &Url, download: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    fs_err::File::open(download)?.take(SEARCHED_SIZE).read_to_end(&mut start)?;
    start.make_ascii_lowercase();
    let mut text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
    // A declaration and comments may come first.
    while let Some((_, rest)) = [("<?xml", "?>"), ("<!--", "-->")]
        .iter()
        .find_map(|(open, close)| text.strip_prefix(open.as_bytes())?.split_once_str(close))
    {
        text = rest.trim_ascii_start();
    }
    let is_page = ["<!doctype html", "<html", "<head>"].iter().any(|tag| text.starts_with_str(tag));
    let path = url.path().to_lowercase();
    let names_page = [".html", ".htm", ".xhtml"].iter().any(|ending| path.ends_with(ending));
    Ok(is_page && (!names_page || asks_for_password(text)))
}

/// Whether the page has a field for a password.
pub fn asks_for_password(page: &[u8]) -> bool {
    page.to_ascii_lowercase().replace("\"", "").replace("'", "").contains_str("type=password")
}
