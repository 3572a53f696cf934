//! What each target in `fuzz/` does with one input. A panic is a finding.
#![expect(clippy::missing_panics_doc, reason = "these functions exist to find panics")]

use std::io::{self, Cursor};

use crate::base::byte_range::ByteRange;
use crate::base::digest::Digest;
use crate::base::edit;
use crate::base::target::Target;
use crate::format::binary::BinaryInfo;
use crate::format::blob::{BlobStack, Index, IndexedBlob, Storage, index, repack};
use crate::format::oci::{Name, Reference};
use crate::format::sif::describe;
use crate::format::squashfs::{Listing, Squashfs};

/// Parses an ELF file, a CUDA fat binary or an AMD bundle.
pub fn binary(bytes: &[u8]) {
    let bytes = bytes.to_vec();
    let file = ByteRange::new(&bytes, bytes.len() as u64);
    BinaryInfo::parse(file).expect("damage is recorded, and is not an error");
}

/// Indexes and repacks a blob, and reads back whatever was accepted.
pub fn blob(bytes: &[u8]) {
    let size = bytes.len() as u64;
    if let Ok(accepted) = index(bytes, Digest::from_content(bytes), size) {
        read_back(accepted, bytes.into());
    }
    let mut repacked = Vec::new();
    if let Ok((written, _)) = repack(bytes, size, &mut repacked) {
        let read = index(&repacked[..], written.blob, written.size).expect("it is in our format");
        assert_eq!(read.members, written.members);
        read_back(written, repacked);
    }
}

/// A blob that was accepted must be readable, and must give a squashfs or an error.
fn read_back(index: Index, bytes: Vec<u8>) {
    let blob = IndexedBlob { index, storage: Storage::Memory(bytes) };
    blob.hashed_index().expect("every file can be read");
    if let Ok(stack) = BlobStack::new(vec![blob.into()])
        && let Ok(squashfs) = Squashfs::new(&stack)
    {
        squashfs.write(&mut io::sink()).ok();
    }
}

/// Parses an image reference, and checks that its name survives being printed and parsed again.
pub fn reference(text: &str) {
    let Ok(reference) = text.parse::<Reference>() else { return };
    assert!(!reference.file_stem().contains('/'));
    if let Reference::Docker(name) | Reference::Oras(name) = reference {
        let again: Name = name.to_string().parse().expect("what is printed can be read");
        assert_eq!(again.to_string(), name.to_string());
    }
}

/// Reads a SIF's header, descriptors and JSON objects.
pub fn sif(bytes: &[u8]) {
    describe(&mut Cursor::new(bytes)).ok();
}

/// Reads a squashfs's tree, and both ends of each file.
pub fn squashfs(bytes: &[u8]) {
    let bytes = bytes.to_vec();
    let image = ByteRange::new(&bytes, bytes.len() as u64);
    let Ok(listing) = Listing::read(image) else { return };
    let reader = listing.contents.reader(image);
    for (number, entry) in listing.entries.iter().enumerate().filter(|(_, entry)| entry.size() > 0)
    {
        let source = reader.file(number);
        let file = ByteRange::new(&source, entry.size());
        file.head(8192).ok();
        file.read(entry.size() - 1, 1).ok();
    }
}

/// Thins a binary for a GPU of each vendor. The result must be readable, must serve that GPU as well
/// as before, and must have nothing left to cut.
pub fn thin(bytes: &[u8]) {
    for target in ["sm_80", "gfx90a"] {
        let target = target.parse().expect("it is a target");
        let once = thinned(bytes, &target);
        let [before, after] = [bytes.to_vec(), once.clone()].map(|bytes| {
            let parsed = BinaryInfo::parse(ByteRange::new(&bytes, bytes.len() as u64));
            parsed.expect("damage is not an error").unwrap_or_default()
        });
        // In a made-up ELF file, the code may lie on top of the tables that describe it.
        if before.damage.is_none() && !bytes.starts_with(b"\x7fELF") {
            let best_fit =
                |binary: &BinaryInfo| binary.listed.iter().map(|code| code.fit(&target)).max();
            assert_eq!((&after.damage, best_fit(&after)), (&None, best_fit(&before)));
            assert!(thinned(&once, &target) == once);
        }
    }
}

/// Returns `bytes` as they are after thinning.
pub fn thinned(bytes: &[u8], target: &Target) -> Vec<u8> {
    let original = bytes.to_vec();
    let file = ByteRange::new(&original, original.len() as u64);
    let edits =
        crate::format::binary::thin(file, target).expect("what is not understood is left alone");
    assert!(edits.is_sorted_by(|first, second| first.end() <= second.offset));
    assert!(edits.last().is_none_or(|last| last.end() <= file.len));
    let mut thinned = original.clone();
    edit::apply(&edits, file, 0, &mut thinned).expect("the edits lie inside the file");
    thinned
}
