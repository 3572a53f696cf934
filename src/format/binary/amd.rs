//! Reads the GPU targets of AMD's offload bundles, plain or compressed, and of bare code objects.

use std::io::{self, BufRead, Read};

use anyhow::{Result, bail, ensure};
use bstr::ByteSlice;

use super::Unit;
use crate::base::byte_range::{ByteRange, Corrupt, read_le};
use crate::base::target::GpuCode;

pub const PLAIN_MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
pub const COMPRESSED_MAGIC: &[u8] = b"CCOB";
const ZLIB: u64 = 0;
pub const ZSTD: u64 = 1;
/// The table of entries lies at a bundle's start, and takes some 60 bytes for each target.
pub const MAX_TABLE: u64 = 1 << 14;
/// This many bytes hold the first zstd block and its headers.
const FIRST_BLOCK: u64 = (1 << 17) + 64;
pub const BAD_COMPRESSION: Corrupt = Corrupt("a compressed offload bundle in it is broken");

/// The `gfx` processors, by the machine byte in a code object's `e_flags`.
#[rustfmt::skip]
const MACHINES: [(u8, &str); 40] = [
    (0x2a, "803"), (0x2c, "900"), (0x2d, "902"), (0x2e, "904"), (0x2f, "906"), (0x30, "908"),
    (0x31, "909"), (0x3f, "90a"), (0x32, "90c"), (0x40, "940"), (0x4b, "941"), (0x4c, "942"),
    (0x4f, "950"), (0x33, "1010"), (0x34, "1011"), (0x35, "1012"), (0x42, "1013"), (0x36, "1030"),
    (0x37, "1031"), (0x38, "1032"), (0x39, "1033"), (0x3e, "1034"), (0x3d, "1035"), (0x45, "1036"),
    (0x41, "1100"), (0x46, "1101"), (0x47, "1102"), (0x44, "1103"), (0x43, "1150"), (0x4a, "1151"),
    (0x55, "1152"), (0x58, "1153"), (0x48, "1200"), (0x4e, "1201"),
    (0x51, "9-generic"), (0x5f, "9-4-generic"), (0x52, "10-1-generic"), (0x53, "10-3-generic"),
    (0x54, "11-generic"), (0x59, "12-generic"),
];

pub fn is_bundle(head: &[u8]) -> bool {
    let is_compressed = |rest: &[u8]| matches!(rest, [1..=3, 0, ..]);
    head.starts_with(PLAIN_MAGIC) || head.strip_prefix(COMPRESSED_MAGIC).is_some_and(is_compressed)
}

/// Reads bundles that follow each other.
pub fn read_bundles(mut rest: ByteRange<'_>, add: &mut impl FnMut(Unit)) -> Result<()> {
    loop {
        rest = rest.skip_zeros()?;
        if rest.len == 0 {
            return Ok(());
        }
        let head = rest.head(MAX_TABLE)?;
        let (table, length) = if head.starts_with(COMPRESSED_MAGIC) {
            let Some(bundle) = CompressedBundle::read(rest)? else {
                add([GpuCode::Unknown("a bundle of a newer format".into())].into());
                return Ok(());
            };
            (bundle.table, bundle.length)
        } else {
            let table = Table::read(&head)?;
            let length = table.bundle_length();
            (table, length)
        };
        add(table.entries.iter().filter_map(BundleEntry::code).collect());
        rest = rest.skip(length)?;
    }
}

/// The table at the start of a plain bundle.
pub struct Table {
    pub entries: Vec<BundleEntry>,
    pub length: u64,
}

pub struct BundleEntry {
    /// The id is `KIND-TRIPLE-TARGET`, and each of the last two may hold hyphens.
    pub id: Vec<u8>,
    /// The offset counts from the start of the plain bundle.
    pub offset: u64,
    pub size: u64,
}

impl Table {
    pub fn read(head: &Vec<u8>) -> Result<Self> {
        ensure!(head.starts_with(PLAIN_MAGIC), Corrupt("an offload bundle in it has no header"));
        let table = ByteRange::new(head, head.len() as u64);
        let mut entries = Vec::new();
        let mut length = 32;
        for _ in 0..read_le(&table.read(24, 8)?) {
            let fields = table.read(length, 24)?;
            let id = table.read(length + 24, read_le(&fields[16..]))?;
            length += 24 + id.len() as u64;
            entries.push(BundleEntry {
                id,
                offset: read_le(&fields[..8]),
                size: read_le(&fields[8..16]),
            });
        }
        Ok(Self { entries, length })
    }

    pub fn bundle_length(&self) -> u64 {
        self.entries
            .iter()
            .map(|entry| entry.offset.saturating_add(entry.size))
            .fold(self.length, u64::max)
    }
}

impl BundleEntry {
    /// Returns `None` for the host's entry.
    pub fn code(&self) -> Option<GpuCode> {
        let id = self.id.to_str_lossy();
        match id.find("-gfx") {
            _ if id.starts_with("host-") => None,
            Some(at) => Some(GpuCode::Amd(id[at + 1..].into())),
            None if id.contains("spir") => Some(GpuCode::Unknown("SPIR-V".into())),
            None => Some(GpuCode::Unknown(format!("the bundle entry `{id}`"))),
        }
    }
}

pub struct CompressedBundle<'a> {
    pub version: u64,
    pub method: u64,
    /// The length includes the header.
    pub length: u64,
    /// This inflates to a plain bundle.
    pub data: ByteRange<'a>,
    pub table: Table,
}

impl<'a> CompressedBundle<'a> {
    /// Returns `None` for a bundle of a newer format.
    pub fn read(start: ByteRange<'a>) -> Result<Option<Self>> {
        let header = start.read(0, 32)?;
        let version = read_le(&header[4..6]);
        let (header_size, length) = match version {
            1 => (20, None),
            2 => (24, Some(read_le(&header[8..12]))),
            3 => (32, Some(read_le(&header[8..16]))),
            _ => return Ok(None),
        };
        let data = start.slice(0, length.unwrap_or(start.len))?.skip(header_size)?;
        let first = data.head(FIRST_BLOCK)?;
        let method = read_le(&header[6..8]);
        let decoder: Box<dyn Read> = match method {
            ZLIB => Box::new(flate2::bufread::ZlibDecoder::new(&first[..])),
            ZSTD => {
                Box::new(zstd::Decoder::with_buffer(with_small_window(&first)?)?.single_frame())
            }
            _ => bail!(BAD_COMPRESSION),
        };
        let mut head = Vec::new();
        // The decoder may run out of input, and the table then says whether that was too soon.
        decoder.take(MAX_TABLE).read_to_end(&mut head).ok();
        let length = match length {
            Some(length) => length,
            None if method == ZSTD => header_size + zstd_length(data)?,
            None => header_size + zlib_length(data)?,
        };
        Ok(Some(Self { version, method, length, data, table: Table::read(&head)? }))
    }
}

fn zstd_header_size(frame: &[u8]) -> Result<usize> {
    let [0x28, 0xb5, 0x2f, 0xfd, flags, ..] = *frame else { bail!(BAD_COMPRESSION) };
    let is_single_segment = usize::from(flags >> 5 & 1);
    let content_size = [is_single_segment, 2, 4, 8][usize::from(flags >> 6)];
    Ok(6 - is_single_segment + [0, 1, 2, 4][usize::from(flags & 3)] + content_size)
}

/// Replaces the frame's header. clang asks for a window of up to gigabytes, which the first block
/// does not need.
fn with_small_window(frame: &[u8]) -> Result<impl BufRead> {
    const HEADER_WITH_1_MIB: &[u8] = b"\x28\xb5\x2f\xfd\x00\x50";
    Ok(HEADER_WITH_1_MIB.chain(frame.get(zstd_header_size(frame)?..).ok_or(BAD_COMPRESSION)?))
}

/// Adds up the sizes of a zstd frame's blocks, because a version 1 bundle does not state its length.
fn zstd_length(data: ByteRange<'_>) -> Result<u64> {
    let start = data.head(5)?;
    let mut position = zstd_header_size(&start)? as u64;
    loop {
        let block = read_le(&data.read(position, 3)?);
        let is_last = block & 1 == 1;
        let is_one_byte_repeated = block >> 1 & 3 == 1;
        position += 3 + if is_one_byte_repeated { 1 } else { block >> 3 };
        if is_last {
            let has_checksum = start[4] & 4 != 0;
            return Ok(position + if has_checksum { 4 } else { 0 });
        }
    }
}

fn zlib_length(data: ByteRange<'_>) -> Result<u64> {
    let mut decoder = flate2::write::ZlibDecoder::new(io::sink());
    loop {
        let piece = data.skip(decoder.total_in())?.head(FIRST_BLOCK)?;
        if io::Write::write(&mut decoder, &piece).or(Err(BAD_COMPRESSION))? == 0 {
            return Ok(decoder.total_in());
        }
    }
}

/// Returns the target of the code object that has this 64-byte ELF header.
pub fn code_object(header: &[u8]) -> GpuCode {
    let abi_version = header[8];
    let machine = header[48];
    let features = header[49];
    let Some((_, processor)) = MACHINES.iter().find(|(known, _)| *known == machine) else {
        return GpuCode::Amd(format!("machine-{machine:#x}"));
    };
    // From code object version 4, a feature has two bits: unsupported, any, off or on. Before that,
    // it has one bit, which means on.
    let settings = match abi_version {
        2.. => [features >> 2 & 3, features & 3],
        _ => [(features >> 1 & 1) * 3, (features & 1) * 3],
    };
    let features = ["sramecc", "xnack"].iter().zip(settings).map(|(name, setting)| match setting {
        2 => format!(":{name}-"),
        3 => format!(":{name}+"),
        _ => String::new(),
    });
    GpuCode::Amd(format!("gfx{processor}{}", features.collect::<String>()))
}
