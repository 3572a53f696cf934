//! Rewrites a Java keystore of trusted certificates, so that the same certificates give the same bytes.
//!
//! The JKS format dates each entry, lists the entries in the order of a hash table, and ends with a
//! SHA-1 of the password and the content.

use aws_lc_rs::digest::{self, SHA1_FOR_LEGACY_USE_ONLY};

/// The magic number and the version.
const HEADER: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
const TRUSTED_CERTIFICATE: &[u8] = b"\0\0\0\x02";
/// Every JDK's `cacerts` has this password.
const PASSWORD: &str = "changeit";
/// The format puts this text between the password and the content.
const SALT: &[u8] = b"Mighty Aphrodite";

/// Sorts the entries by alias, and dates them `seconds` after 1970. Returns `None` for a file of
/// another format, with another password, or with private keys.
pub fn normalize(keystore: &[u8], seconds: u32) -> Option<Vec<u8>> {
    let (content, stored_checksum) = keystore.split_last_chunk::<20>()?;
    if checksum(content).as_ref() != stored_checksum {
        return None;
    }
    let mut rest = content.strip_prefix(HEADER)?;
    let count = rest.split_off(..4)?;
    let date = (u64::from(seconds) * 1000).to_be_bytes();
    let mut entries = Vec::new();
    while !rest.is_empty() {
        rest = rest.strip_prefix(TRUSTED_CERTIFICATE)?;
        let alias = take_field(&mut rest, 2)?;
        rest.split_off(..date.len())?;
        let kind = take_field(&mut rest, 2)?;
        let certificate = take_field(&mut rest, 4)?;
        entries.push([TRUSTED_CERTIFICATE, alias, &date, kind, certificate].concat());
    }
    entries.sort();
    let content = [HEADER, count, &entries.concat()].concat();
    Some([&content, checksum(&content).as_ref()].concat())
}

/// Takes a length of `width` bytes, together with as many bytes as it says.
fn take_field<'a>(rest: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = rest.get(..width)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
    rest.split_off(..width + length)
}

fn checksum(content: &[u8]) -> digest::Digest {
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    digest::digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, SALT, content].concat())
}
