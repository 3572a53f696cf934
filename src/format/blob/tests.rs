//! Tests that blobs are written, indexed and repacked faithfully, and that hostile tars are refused.

use std::io::Read;

use proptest::prelude::*;

use super::*;
use crate::format::tree::tests::{parse_entries, seeded};

/// Bytes that do not compress, and that differ for each `seed`.
pub fn noise(seed: usize, length: usize) -> Vec<u8> {
    let chunks = (0..).flat_map(|count| *Digest::from_content(format!("{seed} {count}")).bytes());
    chunks.take(length).collect()
}

pub fn file(path: &str, content: Vec<u8>) -> (Entry, Vec<u8>) {
    (Entry::file(path, 0o644, &content), content)
}

pub fn without_content(shorthand: &str) -> Vec<(Entry, Vec<u8>)> {
    parse_entries(shorthand).into_iter().map(|entry| (entry, Vec::new())).collect()
}

fn bytes(blob: &IndexedBlob) -> &[u8] {
    let Storage::Memory(bytes) = &blob.storage else { unreachable!() };
    bytes
}

/// Hashes the files of `index`, which was read from the same bytes as `blob` has.
fn hashed(index: Index, blob: &IndexedBlob) -> Index {
    assert!(index.entries.iter().any(|entry| entry.kind.is_unhashed()));
    IndexedBlob { index, storage: Storage::Memory(bytes(blob).into()) }.hashed_index().unwrap()
}

fn sample() -> IndexedBlob {
    let long = "n".repeat(200);
    let mut entries = without_content(&format!("d/ d/{long}/ d/link->a//b/./{long}/ -d/gone !d"));
    entries.push(file("d/text", "a line of text\n".repeat(20_000).into()));
    entries.push(file("d/noise\nand more", noise(0, BLOCK_SIZE + 1)));
    entries.extend(without_content("d/hard=>d/text"));
    IndexedBlob::in_memory(&entries).unwrap()
}

/// If this fails after an upgrade, every image's digest has changed: raise the key version.
#[test]
fn the_bytes_are_pinned() {
    insta::assert_snapshot!(sample().index.blob);
}

#[test]
fn repacking_our_own_blob_changes_nothing() {
    let blob = sample();
    let mut again = Vec::new();
    let (index, diff_id) = repack(bytes(&blob), blob.index.size, &mut again).unwrap();
    assert_eq!((&hashed(index, &blob), diff_id), (&blob.index, blob.index.diff_id));
    assert_eq!(again, bytes(&blob));
}

#[test]
fn a_file_that_ends_early_is_an_error() {
    let error = Writer::new(Vec::new()).append(Entry::file("f", 0o644, b"long"), &b"lo"[..]);
    assert!(format!("{:#}", error.unwrap_err()).contains("shorter"));
}

#[test]
fn a_damaged_member_is_noticed() {
    let mut blob = IndexedBlob::in_memory(&[file("f", noise(0, BLOCK_SIZE))]).unwrap();
    let Storage::Memory(bytes) = &mut blob.storage else { unreachable!() };
    bytes[BLOCK_SIZE / 2] ^= 1;
    assert!(Reader::open(&blob).unwrap().copy(0, &mut Vec::new()).is_err());
}

#[test]
fn each_part_of_a_split_change_has_its_folders() {
    let parts = split_by_size(parse_entries("a/ a/b/ a/b/x=11 a/b/y=22 a/z=3 c=44"), 3);
    assert_eq!(parts, ["a/ a/b/ a/b/x=11", "a/ a/b/ a/b/y=22 a/z=3", "c=44"].map(parse_entries));
}

#[test]
fn only_large_equal_files_become_links() {
    let large = vec![7; BLOCK_SIZE];
    let mut entries = parse_entries("small=1 small-too=1");
    entries.extend(
        [("a", 0o644), ("b", 0o755), ("c", 0o644)]
            .map(|(path, mode)| Entry::file(path, mode, &large)),
    );
    link_duplicates(&mut entries);
    let links: Vec<_> =
        entries.into_iter().filter(|entry| matches!(entry.kind, Kind::HardLink(_))).collect();
    assert_eq!(links, parse_entries("c=>a"));
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn gzip_and_the_index_find_the_same_content(
        sizes in prop::collection::vec((0..3usize, prop_oneof![0..3usize, 0..BLOCK_SIZE, BLOCK_SIZE - 600..BLOCK_SIZE]), 1..8),
    ) {
        let sizes = sizes.iter().map(|(blocks, tail)| blocks * BLOCK_SIZE + tail).enumerate();
        let files: Vec<_> = sizes.map(|(number, size)| file(&format!("f{number}"), noise(number, size))).collect();
        let blob = IndexedBlob::in_memory(&files).unwrap();
        prop_assert!(blob.index.members.iter().all(|member| member.inflated <= BLOCK_SIZE));

        let mut tar = tar::Archive::new(flate2::read::MultiGzDecoder::new(bytes(&blob)));
        let mut entries = tar.entries().unwrap();
        for (number, (_, content)) in files.iter().enumerate() {
            let mut streamed = Vec::new();
            let mut indexed = Vec::new();
            entries.next().unwrap().unwrap().read_to_end(&mut streamed).unwrap();
            Reader::open(&blob).unwrap().copy(number, &mut indexed).unwrap();
            prop_assert!(streamed == *content && indexed == *content);
        }
    }
}

#[test]
fn only_a_blob_in_our_format_is_indexed_without_repacking() {
    let blob = sample();
    let indexed = hashed(index(bytes(&blob), blob.index.blob, blob.index.size).unwrap(), &blob);
    assert_eq!(
        (&indexed.members, &indexed.entries, indexed.diff_id),
        (&blob.index.members, &blob.index.entries, blob.index.diff_id)
    );
    for entry in (0..indexed.entries.len()).filter(|&entry| indexed.entries[entry].size() > 0) {
        assert_eq!(indexed.positions[entry], blob.index.positions[entry]);
    }

    // Well-formed members that are cut elsewhere, and a member that lies about its Adler-32.
    let mut tar = Vec::new();
    flate2::read::MultiGzDecoder::new(bytes(&blob)).read_to_end(&mut tar).unwrap();
    let recut: Vec<_> =
        tar.chunks(BLOCK_SIZE).flat_map(|chunk| gzip_member::encode(chunk).0).collect();
    let mut lying = bytes(&blob).to_vec();
    lying[20] ^= 1;
    for foreign in [recut, lying] {
        assert!(index(foreign.as_slice(), blob.index.blob, 0).is_err());
        let (repacked, _) = repack(foreign.as_slice(), 0, Vec::new()).unwrap();
        assert_eq!(hashed(repacked, &blob), blob.index);
    }
}

fn header(name: &str, kind: tar::EntryType, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_ustar();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

fn with_pax(key: &str, value: &str) -> Vec<u8> {
    let length =
        (0..1 << 24).find(|length| format!("{length} {key}={value}\n").len() == *length).unwrap();
    let mut tar = header("pax", tar::EntryType::XHeader, length as u64);
    tar.extend(format!("{length} {key}={value}\n").bytes());
    tar.resize(tar.len().next_multiple_of(512), 0);
    [tar, header("short", tar::EntryType::Regular, 0)].concat()
}

#[test]
fn a_pax_value_may_hold_a_newline() {
    let (index, _) = repack(with_pax("path", "two\nlines").as_slice(), 0, Vec::new()).unwrap();
    assert_eq!(index.entries[0].path, "two\nlines");
}

#[test]
fn a_blob_past_a_limit_is_refused_at_its_header() {
    for (tar, complaint) in [
        (header("bomb", tar::EntryType::Regular, 1 << 40), "expands to more than"),
        (header("pax", tar::EntryType::XHeader, 1 << 30), "extended header"),
        (with_pax("path", &"a/".repeat(3000)), "over 4096 bytes"),
        (with_pax("path", &"a".repeat(256)), "over 255 bytes"),
        (header("cut", tar::EntryType::Regular, 9), "shorter"),
        (vec![b'x'; 512], "not a tar"),
    ] {
        let error = format!("{:#}", repack(tar.as_slice(), 1000, Vec::new()).unwrap_err());
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn endless_entries_are_refused() {
    struct Endless(Vec<u8>);
    impl Read for Endless {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let length = self.0.as_slice().read(buffer)?;
            self.0.rotate_left(length);
            Ok(length)
        }
    }
    let error = tar_reader::read_entries(
        std::io::BufReader::new(Endless(header(".wh..wh.x", tar::EntryType::Regular, 0))),
        0,
        |_, _, _| Ok(()),
    );
    assert!(error.unwrap_err().to_string().contains("more than 2000000 entries"));
}
