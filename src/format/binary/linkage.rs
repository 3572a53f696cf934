//! Reads the dynamic linking information of a program or a shared library: its needs and its exports.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use bstr::{BString, ByteSlice};
use object::LittleEndian as LE;
use object::elf::{self, Dyn64, Sym64, Versym};
use object::read::elf::SectionHeader;
use serde::{Deserialize, Serialize};

use super::elf::{Elf, Section, name_at, string_at};
use crate::base::byte_range::{ByteRange, Corrupt};

/// The limit on needed libraries, and on symbol versions. Real files have a few hundred at most.
const MAX_NAMES: usize = 4096;
const MAX_PATH_LENGTH: usize = 1 << 16;
const BAD_VERSIONS: Corrupt = Corrupt("its table of symbol versions is broken");

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Linkage {
    pub interpreter: Option<BString>,
    pub soname: Option<BString>,
    pub needed: Vec<BString>,
    pub rpath: Option<BString>,
    pub runpath: Option<BString>,
    pub defined_versions: Vec<BString>,
    /// A library and a version, by the number through which symbols refer to them.
    pub needed_versions: BTreeMap<u16, (BString, BString)>,
    pub imports: Vec<Import>,
    /// The sorted hashes of the exported names. An image has a million, and the names would take 100 MB.
    exports: Vec<u32>,
    pub is_python_module: bool,
}

/// A symbol that another file has to define.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Import {
    pub hash: u32,
    /// A key of [`Linkage::needed_versions`], if the symbol has a version.
    pub version: u16,
}

impl Linkage {
    /// Returns `None` if `file` is not linked dynamically.
    pub(super) fn parse(file: &Elf<'_>) -> Result<Option<Self>> {
        let Some(strings) = dynamic_strings(file)? else { return Ok(None) };
        let mut linkage = Self::default();
        let interpreter =
            file.segments.iter().find(|segment| segment.p_type.get(LE) == elf::PT_INTERP);
        if let Some(segment) = interpreter {
            let path = file.file().skip(segment.p_offset.get(LE))?.head(4096)?;
            linkage.interpreter = Some(name_at(&path, 0).into());
        }
        linkage.read_dynamic(&file.records(elf::SHT_DYNAMIC)?, &strings)?;
        linkage.read_versions(file, &strings)?;

        let versions: Vec<Versym<LE>> = file.records(elf::SHT_GNU_VERSYM)?;
        for (number, symbol) in file.records::<Sym64<LE>>(elf::SHT_DYNSYM)?.iter().enumerate() {
            let name = name_at(&strings, symbol.st_name.get(LE));
            if symbol.st_shndx.get(LE) != elf::SHN_UNDEF {
                linkage.exports.push(hash(name));
                linkage.is_python_module |= name.starts_with(b"PyInit_");
            } else if symbol.st_bind() == elf::STB_GLOBAL {
                let version =
                    versions.get(number).map_or(0, |Versym(version)| version.get(LE).index().0);
                linkage.imports.push(Import { hash: hash(name), version });
            }
        }
        linkage.exports.sort_unstable();
        Ok(Some(linkage))
    }

    fn read_dynamic(&mut self, entries: &[Dyn64<LE>], strings: &[u8]) -> Result<()> {
        let entries = entries.iter().take_while(|entry| entry.d_tag.get(LE) != elf::DT_NULL);
        for (number, entry) in entries.enumerate() {
            ensure!(number < MAX_NAMES, Corrupt("its dynamic section has no end"));
            let text =
                |max_length| BString::from(string_at(strings, entry.d_val.get(LE), max_length));
            match entry.d_tag.get(LE) {
                elf::DT_NEEDED => self.needed.push(text(MAX_NAMES)),
                elf::DT_SONAME => self.soname = Some(text(MAX_NAMES)),
                elf::DT_RPATH => self.rpath = Some(text(MAX_PATH_LENGTH)),
                elf::DT_RUNPATH => self.runpath = Some(text(MAX_PATH_LENGTH)),
                _ => {}
            }
        }
        Ok(())
    }

    fn read_versions(&mut self, file: &Elf<'_>, strings: &[u8]) -> Result<()> {
        let name = |offset| BString::from(name_at(strings, offset));
        // `object` finds a section by the offset in its header. It is given only that section's
        // bytes, so the offset must be 0.
        let load = |section: &Section| {
            let mut header = *section;
            header.sh_offset.set(LE, 0);
            anyhow::Ok((header, file.bytes(section)?))
        };
        if let Some(section) = file.section_of_type(elf::SHT_GNU_VERDEF) {
            let (header, bytes) = load(section)?;
            let table = header.gnu_verdef(LE, &bytes[..]).or(Err(BAD_VERSIONS))?;
            for definition in table.into_iter().flat_map(|(table, _)| table).take(MAX_NAMES) {
                let first = definition.and_then(|(_, mut names)| names.next());
                if let Some(first) = first.or(Err(BAD_VERSIONS))? {
                    self.defined_versions.push(name(first.vda_name.get(LE)));
                }
            }
        }
        if let Some(section) = file.section_of_type(elf::SHT_GNU_VERNEED) {
            let (header, bytes) = load(section)?;
            let table = header.gnu_verneed(LE, &bytes[..]).or(Err(BAD_VERSIONS))?;
            let mut count = 0;
            for need in table.into_iter().flat_map(|(table, _)| table).take(MAX_NAMES) {
                let (need, versions) = need.or(Err(BAD_VERSIONS))?;
                for version in versions {
                    let version = version.or(Err(BAD_VERSIONS))?;
                    count += 1;
                    ensure!(count < MAX_NAMES, BAD_VERSIONS);
                    if !version.vna_flags.get(LE).contains(elf::VER_FLG_WEAK) {
                        let names = (name(need.vn_file.get(LE)), name(version.vna_name.get(LE)));
                        self.needed_versions.insert(version.vna_other(LE).index().0, names);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn exports(&self, import: Import) -> bool {
        self.exports.binary_search(&import.hash).is_ok()
    }

    pub(super) fn imports(&self, name: &str) -> bool {
        let wanted = hash(name.as_bytes());
        self.imports.iter().any(|import| import.hash == wanted)
    }
}

/// Returns the names of the symbols that `file` imports and whose [`Import::hash`] is in `hashes`.
pub fn imported_names(
    file: ByteRange<'_>,
    hashes: &BTreeSet<u32>,
) -> Result<BTreeMap<u32, String>> {
    let file = Elf::parse(file)?;
    let strings = dynamic_strings(&file)?.unwrap_or_default();
    let symbols: Vec<Sym64<LE>> = file.records(elf::SHT_DYNSYM)?;
    let imports = symbols.iter().filter(|symbol| symbol.st_shndx.get(LE) == elf::SHN_UNDEF);
    let names = imports.map(|symbol| name_at(&strings, symbol.st_name.get(LE)));
    let wanted = names.filter(|name| hashes.contains(&hash(name)));
    Ok(wanted.map(|name| (hash(name), name.to_str_lossy().into())).collect())
}

fn dynamic_strings(file: &Elf<'_>) -> Result<Option<Vec<u8>>> {
    let Some(dynamic) = file.section_of_type(elf::SHT_DYNAMIC) else { return Ok(None) };
    let section = file.sections.get(dynamic.sh_link.get(LE) as usize);
    file.bytes(section.ok_or(Corrupt("its dynamic section has no names"))?).map(Some)
}

fn hash(name: &[u8]) -> u32 {
    libdeflater::crc32(name)
}
