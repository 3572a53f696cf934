//! Reads the GPU architectures of NVIDIA's fat binaries and cubins.
//!
//! Their headers name the architecture, so a cubin is decompressed only if it may have no kernel.

use anyhow::{Result, ensure};
use bstr::ByteSlice;

use super::elf::Elf;
use super::{Unit, lz4};
use crate::base::byte_range::{ByteRange, Corrupt, read_le};
use crate::base::target::{GpuCode, Sm};

/// The magic number, followed by the version (1) and the size of the header (16).
pub const MAGIC: &[u8] = b"\x50\xed\x55\xba\x01\x00\x10\x00";
pub const CONTAINER_HEADER: u64 = 16;
const ENTRY_HEADER: u64 = 64;
const PTX: u64 = 1;
const CUBIN: u64 = 2;
const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
const SUFFIXES: [(u64, char); 2] = [(0x10_0000, 'a'), (0x20_0000, 'f')];
/// Most containers have one or two for each architecture, and a device-linked one has some for each source file.
const MAX_ENTRIES: usize = 1 << 16;
/// No cubin with a kernel is this small.
const MAX_SURELY_EMPTY: u64 = 1024;
/// This is twice the size of the largest cubin without a kernel in CUDA 13's libraries.
const MAX_POSSIBLY_EMPTY: u64 = 16 << 10;
const MAX_ATTRIBUTES_SIZE: u64 = 4096;
const SEARCH_WINDOW: u64 = 1 << 20;

pub struct Container {
    pub unit: Unit,
    /// nvcc writes cubins even for a source file that has no kernel. The driver never loads those.
    pub has_no_kernels: bool,
    length: u64,
}

pub struct ContainerEntry<'a> {
    /// This is `None` for the other kinds, such as input to NVIDIA's linker.
    pub code: Option<GpuCode>,
    /// The header and the payload.
    pub whole: ByteRange<'a>,
    header: Vec<u8>,
    payload: ByteRange<'a>,
}

/// Reads containers that follow each other.
pub fn read_containers(mut rest: ByteRange<'_>, add: &mut impl FnMut(&Container)) -> Result<()> {
    loop {
        rest = rest.skip_zeros()?;
        if rest.len == 0 {
            return Ok(());
        }
        let container = read_container(rest)?;
        add(&container);
        rest = rest.skip(container.length)?;
    }
}

/// Reads the containers that lie among other data.
pub fn find_containers(mut rest: ByteRange<'_>, add: &mut impl FnMut(&Container)) -> Result<()> {
    while rest.len > CONTAINER_HEADER {
        let piece = rest.head(SEARCH_WINDOW + CONTAINER_HEADER)?;
        let mut end = 0;
        for at in piece.find_iter(MAGIC).map(|at| at as u64) {
            if at < end || at >= SEARCH_WINDOW {
                continue;
            }
            match read_container(rest.skip(at)?) {
                Ok(container) => {
                    add(&container);
                    end = at + container.length;
                }
                // Code that reads fat binaries has the magic too. What follows is not to be trusted.
                Err(error) if error.is::<Corrupt>() => return Ok(()),
                Err(error) => return Err(error),
            }
        }
        rest = rest.skip(end.max(SEARCH_WINDOW).min(rest.len))?;
    }
    Ok(())
}

fn read_container(start: ByteRange<'_>) -> Result<Container> {
    let mut unit = Unit::new();
    let mut length = CONTAINER_HEADER;
    let mut has_cubins = false;
    let mut has_kernels = false;
    for ContainerEntry { code, whole, header, payload } in read_entries(start)? {
        if let Some(GpuCode::Cubin(_)) = code {
            has_cubins = true;
            has_kernels = has_kernels || !is_empty_cubin(&header, payload)?;
        }
        unit.extend(code);
        length += whole.len;
    }
    Ok(Container { unit, has_no_kernels: has_cubins && !has_kernels, length })
}

/// Lists the entries of the container at `start`.
pub fn read_entries(start: ByteRange<'_>) -> Result<Vec<ContainerEntry<'_>>> {
    let header = start.read(0, CONTAINER_HEADER)?;
    ensure!(header.starts_with(MAGIC), Corrupt("a CUDA fat binary in it has no header"));
    let mut rest = start.slice(CONTAINER_HEADER, read_le(&header[8..16]))?;
    let mut entries = Vec::new();
    while rest.len > 0 {
        let header = rest.read(0, ENTRY_HEADER)?;
        let header_size = read_le(&header[4..8]);
        let flags = read_le(&header[40..48]);
        ensure!(
            header_size >= ENTRY_HEADER && entries.len() < MAX_ENTRIES,
            Corrupt("an entry of a CUDA fat binary in it is broken")
        );
        let suffix = SUFFIXES.iter().find(|(flag, _)| flags & flag != 0).map(|&(_, suffix)| suffix);
        let sm = Sm { number: read_le(&header[28..32]).try_into()?, suffix };
        let code = match read_le(&header[..2]) {
            PTX => Some(GpuCode::Ptx(sm)),
            CUBIN => Some(GpuCode::Cubin(sm)),
            _ => None,
        };
        let payload = rest.slice(header_size, read_le(&header[8..16]))?;
        let whole = rest.slice(0, header_size + payload.len)?;
        rest = rest.skip(whole.len)?;
        entries.push(ContainerEntry { code, whole, header, payload });
    }
    Ok(entries)
}

/// Whether the cubin in `payload` has no kernel. `entry` is its header.
fn is_empty_cubin(entry: &[u8], payload: ByteRange<'_>) -> Result<bool> {
    // This field is 0 for a cubin that is not compressed.
    let inflated = read_le(&entry[56..64]);
    if inflated.max(payload.len) > MAX_POSSIBLY_EMPTY {
        return Ok(false);
    }
    let size = usize::try_from(inflated)?;
    let packed = || payload.head(read_le(&entry[16..20]));
    let cubin = match read_le(&entry[40..48]) & (LZ4 | ZSTD) {
        _ if inflated == 0 => Some(payload.head(MAX_POSSIBLY_EMPTY)?),
        LZ4 => lz4::decompress(&packed()?, size),
        ZSTD => zstd::bulk::decompress(&packed()?, size).ok(),
        _ => None,
    };
    Ok(cubin.map_or(inflated <= MAX_SURELY_EMPTY, |cubin| !cubin.contains_str(".text.")))
}

/// Returns the architecture of the cubin `file`, which has this 64-byte ELF header.
pub fn cubin(header: &[u8], file: ByteRange<'_>) -> Result<GpuCode> {
    let abi_version = header[8];
    let flags = &header[48..52];
    let (number, is_for_one_chip) = match abi_version {
        // CUDA 12 marks the suffix `a` in the flags, and CUDA 13 in an attribute.
        8.. => (flags[1], flags[0] & 8 != 0 || has_one_chip_attribute(file)?),
        _ => (flags[0], flags[1] & 8 != 0),
    };
    Ok(GpuCode::Cubin(Sm { number: number.into(), suffix: is_for_one_chip.then_some('a') }))
}

/// An attribute is a format, a name, and two bytes that are a value or the size of one that follows.
fn has_one_chip_attribute(cubin: ByteRange<'_>) -> Result<bool> {
    const SIZED_FORMAT: u8 = 4;
    const ONE_CHIP: u8 = 9;
    let Some(section) = Elf::parse(cubin)?.section_content(".nv.compat")? else { return Ok(false) };
    let attributes = section.head(MAX_ATTRIBUTES_SIZE)?;
    let mut rest = &attributes[..];
    while let Some((&[format, name, low, high], after)) = rest.split_first_chunk() {
        if name == ONE_CHIP {
            return Ok(low != 0);
        }
        let size = if format == SIZED_FORMAT { u16::from_le_bytes([low, high]) } else { 0 };
        rest = after.get(size.into()..).unwrap_or_default();
    }
    Ok(false)
}
