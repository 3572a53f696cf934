//! Reads the segments and sections of an x86-64 ELF file.

use anyhow::{Context, Result};
use object::elf::{FileHeader64, ProgramHeader64, SectionHeader64, SectionType};
use object::{LittleEndian as LE, Pod, elf, pod};

use crate::base::byte_range::{ByteRange, Corrupt};

pub const MAGIC: &[u8] = b"\x7fELF";
/// Names are cut here, or a table with no NUL in it would be read once for each symbol.
const MAX_NAME_LENGTH: usize = 1024;

pub type Section = SectionHeader64<LE>;

pub struct Elf<'a> {
    file: ByteRange<'a>,
    pub segments: Vec<ProgramHeader64<LE>>,
    pub sections: Vec<Section>,
    names: Vec<u8>,
}

impl<'a> Elf<'a> {
    pub fn parse(file: ByteRange<'a>) -> Result<Self> {
        let header = table::<FileHeader64<LE>>(file, 0, 1)?[0];
        let mut elf = Self {
            file,
            segments: table(file, header.e_phoff.get(LE), header.e_phnum.get(LE).into())?,
            sections: table(file, header.e_shoff.get(LE), header.e_shnum.get(LE).into())?,
            names: Vec::new(),
        };
        if let Some(names) = elf.sections.get(usize::from(header.e_shstrndx.get(LE).0)) {
            elf.names = elf.bytes(names)?;
        }
        Ok(elf)
    }

    pub fn file(&self) -> ByteRange<'a> {
        self.file
    }

    pub fn is_dynamic(&self) -> bool {
        self.segments.iter().any(|segment| segment.p_type.get(LE) == elf::PT_DYNAMIC)
    }

    fn name(&self, section: &Section) -> &[u8] {
        name_at(&self.names, section.sh_name.get(LE))
    }

    /// Whether some section's name starts with `prefix`.
    pub fn has_section(&self, prefix: &str) -> bool {
        self.sections.iter().any(|section| self.name(section).starts_with(prefix.as_bytes()))
    }

    pub fn section_content(&self, name: &str) -> Result<Option<ByteRange<'a>>> {
        let section = self.sections.iter().find(|section| self.name(section) == name.as_bytes());
        section.map(|section| self.content(section)).transpose()
    }

    pub fn section_of_type(&self, kind: SectionType) -> Option<&Section> {
        self.sections.iter().find(|section| section.sh_type.get(LE) == kind)
    }

    fn content(&self, section: &Section) -> Result<ByteRange<'a>> {
        // A file of debugging symbols keeps the headers and drops the content.
        if section.sh_type.get(LE) == elf::SHT_NOBITS {
            return self.file.slice(0, 0);
        }
        self.file.slice(section.sh_offset.get(LE), section.sh_size.get(LE))
    }

    pub fn bytes(&self, section: &Section) -> Result<Vec<u8>> {
        let content = self.content(section)?;
        content.read(0, content.len)
    }

    /// Returns the records in the section of this type. The list is empty if there is no such section.
    pub fn records<T: Pod>(&self, kind: SectionType) -> Result<Vec<T>> {
        let Some(section) = self.section_of_type(kind) else { return Ok(Vec::new()) };
        let content = self.content(section)?;
        table(content, 0, content.len / size_of::<T>() as u64)
    }
}

fn table<T: Pod>(file: ByteRange<'_>, offset: u64, count: u64) -> Result<Vec<T>> {
    let bytes = file.read(offset, count * size_of::<T>() as u64)?;
    Ok(pod::slice_from_all_bytes(&bytes).ok().context(Corrupt("a table is cut"))?.to_vec())
}

pub fn name_at(strings: &[u8], offset: u32) -> &[u8] {
    string_at(strings, offset.into(), MAX_NAME_LENGTH)
}

pub fn string_at(strings: &[u8], offset: u64, max_length: usize) -> &[u8] {
    let rest =
        usize::try_from(offset).ok().and_then(|start| strings.get(start..)).unwrap_or_default();
    let rest = &rest[..rest.len().min(max_length)];
    &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
}
