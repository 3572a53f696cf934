//! Reads the entries of an untrusted tar, within limits.
//!
//! The tar crate's reader holds an extended header of any size in memory, and fails on a PAX value
//! with a newline in it. So only its parser of a single header is used.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use bstr::{BString, ByteSlice};
use tar::{EntryType, Header};

use super::tar_header::{OPAQUE_NAME, RECORD_SIZE, WHITEOUT_PREFIX, padding};
use crate::base::digest::{Digest, Hashing};
use crate::base::image_path::{join, normalize, split};
use crate::format::tree::{Entry, Kind, Meta};

/// Linux's limits on a path and on one name in it.
const MAX_PATH: usize = 4096;
const MAX_NAME: usize = 255;
const MAX_EXTENDED_HEADER: u64 = 1 << 20;
/// The largest images have a few hundred thousand entries.
const MAX_ENTRIES: usize = 2_000_000;
const MAX_PATH_BYTES: usize = 512 << 20;
/// A tar may be this large, and `MAX_RATIO` times its blob on top. Real blobs shrink 2 to 10 times.
const BASE_SIZE_LIMIT: u64 = 16 << 30;
const MAX_RATIO: u64 = 200;

/// The values that GNU and PAX extended headers set for the next entry.
#[derive(Default)]
struct Extensions {
    path: Option<BString>,
    link: Option<BString>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    mtime: Option<u64>,
}

/// Calls `visit` with each entry, the offset of its content in the tar, and that content.
/// Returns the entries, unhashed, and the digest of the whole tar.
pub fn read_entries(
    tar: impl BufRead,
    blob_size: u64,
    mut visit: impl FnMut(&Entry, u64, &mut dyn Read) -> Result<()>,
) -> Result<(Vec<Entry>, Digest)> {
    let limit = BASE_SIZE_LIMIT.saturating_add(blob_size.saturating_mul(MAX_RATIO));
    let too_large = "it expands to more than 16 GiB plus 200 times its size";
    let mut tar = Hashing::new(tar);
    let mut entries = Vec::new();
    let mut extensions = Extensions::default();
    let mut headers = 0;
    let mut path_bytes = 0;
    while let Some(header) = read_header(&mut tar)? {
        if extensions.read(&header, &mut tar)? {
            ensure!(tar.size() <= limit, too_large);
            continue;
        }
        let extensions = std::mem::take(&mut extensions);
        let name = extensions.path.clone().unwrap_or_else(|| header.path_bytes().as_ref().into());
        let in_entry = || format!("in its entry `{:.200}`", name.to_string());
        let (entry, size) = parse_entry(&header, &name, extensions).with_context(in_entry)?;
        headers += 1;
        path_bytes += name.len() + entry.as_ref().map_or(0, link_length);
        ensure!(headers <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        ensure!(path_bytes <= MAX_PATH_BYTES, "its paths add up to more than 512 MiB");
        ensure!(tar.size().saturating_add(size) <= limit, too_large);

        let offset = tar.size();
        let mut content = (&mut tar).take(size);
        if let Some(entry) = &entry {
            visit(entry, offset, &mut content)?;
        }
        while let filled @ 1.. = content.fill_buf()?.len() {
            content.consume(filled);
        }
        ensure!(content.limit() == 0, "it ends {}", in_entry());
        entries.extend(entry);
        skip_padding(&mut tar, size)?;
    }
    let remaining = limit.saturating_sub(tar.size());
    ensure!(
        io::copy(&mut (&mut tar).take(remaining + 1), &mut io::sink())? <= remaining,
        too_large
    );
    let (digest, _) = tar.digest_and_size();
    Ok((entries, digest))
}

fn link_length(entry: &Entry) -> usize {
    match &entry.kind {
        Kind::Symlink(target) | Kind::HardLink(target) => target.len(),
        _ => 0,
    }
}

/// Accepts an early end, because some writers leave out the last padding and the closing records.
fn skip_padding(tar: &mut impl Read, size: u64) -> io::Result<usize> {
    tar.take(padding(size).len() as u64).read_to_end(&mut Vec::with_capacity(RECORD_SIZE))
}

fn read_header(tar: &mut impl Read) -> Result<Option<Header>> {
    let mut record = Vec::with_capacity(RECORD_SIZE);
    tar.take(RECORD_SIZE as u64).read_to_end(&mut record)?;
    if record.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    ensure!(record.len() == RECORD_SIZE, "it ends inside a tar header");
    let header = Header::from_byte_slice(&record).clone();
    let mut recomputed = header.clone();
    recomputed.set_cksum();
    ensure!(header.cksum().ok() == recomputed.cksum().ok(), "it is not a tar archive");
    Ok(Some(header))
}

impl Extensions {
    /// Consumes `header` and its data if it is an extended header. Returns whether it was one.
    fn read(&mut self, header: &Header, tar: &mut impl Read) -> Result<bool> {
        use EntryType::{GNULongLink, GNULongName, XGlobalHeader, XHeader};
        let entry_type @ (GNULongName | GNULongLink | XHeader | XGlobalHeader) =
            header.entry_type()
        else {
            return Ok(false);
        };
        let size = header.entry_size()?;
        ensure!(size <= MAX_EXTENDED_HEADER, "it has an extended header of more than 1 MiB");
        let mut data = Vec::new();
        tar.take(size).read_to_end(&mut data)?;
        skip_padding(tar, size)?;
        let until_nul = || data.split_str("\0").next().map(BString::from);
        match entry_type {
            GNULongName => self.path = until_nul(),
            GNULongLink => self.link = until_nul(),
            XHeader => self.read_pax(&data).context("it has a damaged PAX header")?,
            _ => {}
        }
        Ok(true)
    }

    /// Each record is `LENGTH KEY=VALUE` and a newline, and the length counts all of it.
    fn read_pax(&mut self, mut data: &[u8]) -> Result<()> {
        while let Some((length, _)) = data.split_once_str(" ") {
            let (record, rest) =
                data.split_at_checked(length.to_str()?.parse()?).context("it is cut")?;
            let pair = record
                .get(length.len() + 1..)
                .and_then(|line| line.strip_suffix(b"\n")?.split_once_str("="));
            let (key, value) = pair.context("a record has no value")?;
            let number = || value.to_str().ok()?.split('.').next()?.parse().ok();
            match key {
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.link = Some(value.into()),
                b"size" => self.size = Some(number().context("a size is no number")?),
                b"uid" => self.uid = number(),
                b"gid" => self.gid = number(),
                b"mtime" => self.mtime = number().or(Some(0)),
                _ if key.starts_with(b"GNU.sparse.") => bail!("sparse files are not supported"),
                _ => {}
            }
            data = rest;
        }
        Ok(())
    }
}

/// Returns the entry, unless it is to be ignored, and the size of the content after its header.
fn parse_entry(
    header: &Header,
    name: &[u8],
    extensions: Extensions,
) -> Result<(Option<Entry>, u64)> {
    let link = extensions
        .link
        .or_else(|| Some(header.link_name_bytes()?.as_ref().into()))
        .unwrap_or_default();
    ensure!(name.len().max(link.len()) < MAX_PATH, "a path is over {MAX_PATH} bytes long");
    let path = normalize(name);
    ensure!(
        path.split_str("/").all(|name| name.len() <= MAX_NAME),
        "a name is over {MAX_NAME} bytes long"
    );
    ensure!(!path.contains(&0) && !link.contains(&0), "a path holds a NUL");

    let device =
        || anyhow::Ok((header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0)));
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Directory,
        EntryType::Regular if name.ends_with(b"/") => Kind::Directory,
        EntryType::Regular | EntryType::Continuous => {
            Kind::unhashed_file(extensions.size.map_or_else(|| header.entry_size(), Ok)?)
        }
        EntryType::Symlink if link.is_empty() => bail!("it is a link to nothing"),
        EntryType::Symlink => Kind::Symlink(link),
        EntryType::Link => Kind::HardLink(normalize(&link)),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char => device().map(|(major, minor)| Kind::CharDevice { major, minor })?,
        EntryType::Block => device().map(|(major, minor)| Kind::BlockDevice { major, minor })?,
        other => bail!("the tar type `{}` is not supported", char::from(other.as_byte())),
    };
    let mode = if matches!(kind, Kind::Symlink(_)) { 0o777 } else { header.mode().unwrap_or(0) };
    // Go's tar writer and others leave a zero field blank.
    let meta = Meta {
        uid: extensions.uid.or(header.uid().ok()).unwrap_or(0).try_into()?,
        gid: extensions.gid.or(header.gid().ok()).unwrap_or(0).try_into()?,
        mtime: extensions.mtime.or(header.mtime().ok()).unwrap_or(0).try_into().unwrap_or(u32::MAX),
        ..Meta::new(mode)
    };
    let entry = Entry { path, meta, kind };
    let size = entry.size();
    Ok((decode_whiteout(entry), size))
}

/// Turns an entry whose name starts with `.wh.` into the deletion that it marks.
fn decode_whiteout(entry: Entry) -> Option<Entry> {
    let (folder, name) = split(&entry.path);
    if name == OPAQUE_NAME {
        return Some(Entry::new(folder, 0, Kind::Opaque));
    }
    match name.strip_prefix(WHITEOUT_PREFIX) {
        None => Some(entry),
        // The other names that start with `.wh..wh.` are aufs's bookkeeping.
        Some(deleted)
            if matches!(deleted, b"" | b"." | b"..") || deleted.starts_with(WHITEOUT_PREFIX) =>
        {
            None
        }
        Some(deleted) => Some(Entry::new(join(folder, deleted), 0, Kind::Whiteout)),
    }
}
