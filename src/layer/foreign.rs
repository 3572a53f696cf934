//! Repacks a layer that another tool wrote, so that it too can become a SIF by copying.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::header::{OPAQUE_NAME, WHITEOUT_PREFIX};
use super::{Index, Writer};
use crate::digest::{Digest, Hashing};
use crate::tree::{Entry, Kind, Meta, join, normalize, split};

/// Linux's limits on a path and on one name in it.
const MAX_PATH: usize = 4096;
const MAX_NAME: usize = 255;

/// Undoes the compression that a stream's first bytes announce, if any.
pub fn decompress<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match stream.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(stream)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(stream))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(stream))
        }
        _ => Box::new(stream),
    })
}

/// Writes the entries of `layer` to `to`, in their order and without extended attributes.
/// Returns the new index, and the digest of the original tar.
pub fn repack(layer: impl BufRead, to: impl Write) -> Result<(Index, Digest)> {
    let mut archive = tar::Archive::new(Hashing::new(decompress(layer)?));
    let mut writer = Writer::new(to);
    for item in archive.entries()? {
        let item = item?;
        let described = describe(&item).with_context(|| {
            format!("cannot read the entry `{:.200}`", String::from_utf8_lossy(&item.path_bytes()))
        })?;
        if let Some(entry) = described {
            writer.append_unhashed(entry, item)?;
        }
    }
    let mut tar = archive.into_inner();
    io::copy(&mut tar, &mut io::sink())?;
    Ok((writer.finish()?, tar.digest_and_size().0))
}

fn describe(item: &tar::Entry<'_, impl Read>) -> Result<Option<Entry>> {
    let header = item.header();
    let path = normalize(&item.path_bytes());
    let link = item.link_name_bytes().unwrap_or_default();
    ensure!(path.len().max(link.len()) < MAX_PATH, "a path is over {MAX_PATH} bytes long");
    ensure!(
        path.split(|&byte| byte == b'/').all(|name| name.len() <= MAX_NAME),
        "a name is over {MAX_NAME} bytes long"
    );

    let (folder, name) = split(&path);
    if name == OPAQUE_NAME {
        return Ok(Some(Entry::new(folder, 0, Kind::Opaque)));
    }
    if let Some(deleted) = name.strip_prefix(WHITEOUT_PREFIX) {
        let is_name =
            !matches!(deleted, b"" | b"." | b"..") && !deleted.starts_with(WHITEOUT_PREFIX);
        return Ok(is_name.then(|| Entry::new(join(folder, deleted), 0, Kind::Whiteout)));
    }

    let device = || io::Result::Ok((header.device_major()?, header.device_minor()?));
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: item.size(), digest: Digest::of([]) }
        }
        EntryType::Symlink => Kind::Symlink(link.as_ref().into()),
        EntryType::Link => Kind::HardLink(normalize(&link)),
        EntryType::Fifo => Kind::Fifo,
        entry_type @ (EntryType::Char | EntryType::Block) => {
            let (major, minor) = device()?;
            let (major, minor) = (major.unwrap_or(0), minor.unwrap_or(0));
            match entry_type {
                EntryType::Char => Kind::CharDevice { major, minor },
                _ => Kind::BlockDevice { major, minor },
            }
        }
        EntryType::XGlobalHeader => return Ok(None),
        other => bail!("its tar type `{}` is not supported", char::from(other.as_byte())),
    };
    let mode = if matches!(kind, Kind::Symlink(_)) { 0o777 } else { header.mode()? };
    let meta = Meta {
        uid: header.uid()?.try_into()?,
        gid: header.gid()?.try_into()?,
        mtime: header.mtime()?.try_into().unwrap_or(u32::MAX),
        ..Meta::new(mode)
    };
    Ok(Some(Entry { path, meta, kind }))
}
