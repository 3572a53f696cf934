//! Encodes tar headers field by field, so that no upgrade of the tar crate can change a blob's bytes.

use std::io::Write;

use anyhow::{Result, ensure};
use bstr::BString;
use tar::{EntryType, Header};

use crate::base::image_path::{join, split};
use crate::format::tree::{Entry, Kind};

pub const RECORD_SIZE: usize = 512;
pub const WHITEOUT_PREFIX: &[u8] = b".wh.";
pub const OPAQUE_NAME: &[u8] = b".wh..wh..opq";
/// The size of a header's fields for a name and for a link's target.
const NAME_FIELD_SIZE: usize = 100;

/// The zeros that follow `size` bytes of content.
pub fn padding(size: u64) -> &'static [u8] {
    const ZEROS: [u8; RECORD_SIZE] = [0; RECORD_SIZE];
    &ZEROS[..(size.wrapping_neg() % 512) as usize]
}

/// Encodes the records before an entry's content. Long names use GNU's extension, which takes any bytes.
pub fn encode(entry: &Entry) -> Result<Vec<u8>> {
    let mut header = Header::new_gnu();
    header.set_mode(entry.meta.mode.into());
    header.set_uid(entry.meta.uid.into());
    header.set_gid(entry.meta.gid.into());
    header.set_mtime(entry.meta.mtime.into());
    header.set_size(entry.size());
    if let Kind::CharDevice { major, minor } | Kind::BlockDevice { major, minor } = entry.kind {
        header.set_device_major(major)?;
        header.set_device_minor(minor)?;
    }
    let (entry_type, link): (_, &[u8]) = match &entry.kind {
        Kind::Directory => (EntryType::Directory, b""),
        Kind::File { .. } | Kind::Whiteout | Kind::Opaque => (EntryType::Regular, b""),
        Kind::Symlink(target) => (EntryType::Symlink, target),
        Kind::HardLink(file) => (EntryType::Link, file),
        Kind::CharDevice { .. } => (EntryType::Char, b""),
        Kind::BlockDevice { .. } => (EntryType::Block, b""),
        Kind::Fifo => (EntryType::Fifo, b""),
    };
    header.set_entry_type(entry_type);

    let mut records = Vec::new();
    let fields = header.as_old_mut();
    put_name(&name_in_tar(entry)?, &mut fields.name, EntryType::GNULongName, &mut records)?;
    put_name(link, &mut fields.linkname, EntryType::GNULongLink, &mut records)?;
    header.set_cksum();
    records.extend(header.as_bytes());
    Ok(records)
}

fn name_in_tar(entry: &Entry) -> Result<BString> {
    let (folder, name) = split(&entry.path);
    ensure!(
        !name.starts_with(WHITEOUT_PREFIX),
        "`/{}` cannot be in an image, where a name that starts with `.wh.` marks a deletion",
        entry.path
    );
    Ok(match entry.kind {
        Kind::Directory if entry.path.is_empty() => "./".into(),
        Kind::Directory => join(&entry.path, b""),
        Kind::Whiteout => join(folder, &[WHITEOUT_PREFIX, name].concat()),
        Kind::Opaque => join(&entry.path, OPAQUE_NAME),
        _ => entry.path.clone(),
    })
}

fn put_name(
    name: &[u8],
    field: &mut [u8; NAME_FIELD_SIZE],
    long_form: EntryType,
    records: &mut Vec<u8>,
) -> Result<()> {
    let fitting = name.len().min(NAME_FIELD_SIZE);
    field[..fitting].copy_from_slice(&name[..fitting]);
    if name.len() > NAME_FIELD_SIZE {
        let size = name.len() as u64 + 1;
        let mut header = Header::new_gnu();
        (&mut header.as_old_mut().name[..]).write_all(b"././@LongLink")?;
        header.set_entry_type(long_form);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header.set_cksum();
        records.extend([header.as_bytes(), name, b"\0", padding(size)].concat());
    }
    Ok(())
}
