//! The checksum that ends an index or a note, whose name says nothing of its content.

use crate::base::digest::Digest;

pub fn append(mut content: Vec<u8>) -> Vec<u8> {
    content.extend(Digest::from_content(&content).bytes());
    content
}

/// Returns the content without its checksum, if that is right.
pub fn strip(bytes: &[u8]) -> Option<&[u8]> {
    let (content, checksum) = bytes.split_last_chunk()?;
    (Digest::from_content(content).bytes() == checksum).then_some(content)
}
