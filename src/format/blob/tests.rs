use std::io::Read;

use proptest::prelude::*;

use super::*;
use crate::format::tree::tests::{layer, seeded};

/// Bytes that do not compress, and that differ for each `seed`.
pub fn noise(seed: usize, length: usize) -> Vec<u8> {
    let chunks = (0..).flat_map(|count| *Digest::of(format!("{seed} {count}")).bytes());
    chunks.take(length).collect()
}

pub fn file(path: &str, content: Vec<u8>) -> (Entry, Vec<u8>) {
    (Entry::file(path, 0o644, &content), content)
}

pub fn bare(shorthand: &str) -> Vec<(Entry, Vec<u8>)> {
    layer(shorthand).into_iter().map(|entry| (entry, Vec::new())).collect()
}

fn bytes(layer: &IndexedBlob) -> &[u8] {
    let Storage::Memory(bytes) = &layer.storage else { unreachable!() };
    bytes
}

/// `index`, which was read from a blob with the bytes of `layer`, with its files hashed.
fn hashed(index: Index, layer: &IndexedBlob) -> Index {
    assert!(index.entries.iter().any(|it| it.kind.is_unhashed()));
    IndexedBlob { index, storage: Storage::Memory(bytes(layer).into()) }.hashed_index().unwrap()
}

fn sample() -> IndexedBlob {
    let long = "n".repeat(200);
    let mut entries = bare(&format!("d/ d/{long}/ d/link->a//b/./{long}/ -d/gone !d"));
    entries.push(file("d/text", "a line of text\n".repeat(20_000).into()));
    entries.push(file("d/noise\nand more", noise(0, BLOCK_SIZE + 1)));
    entries.extend(bare("d/hard=>d/text"));
    IndexedBlob::in_memory(&entries).unwrap()
}

/// If this fails after an upgrade, every image's digest has changed: raise the key version.
#[test]
fn the_bytes_are_pinned() {
    insta::assert_snapshot!(sample().index.blob);
}

#[test]
fn repacking_our_own_layer_changes_nothing() {
    let layer = sample();
    let mut again = Vec::new();
    let (index, diff_id) = repack(bytes(&layer), layer.index.size, &mut again).unwrap();
    assert_eq!((&hashed(index, &layer), diff_id), (&layer.index, layer.index.diff_id));
    assert_eq!(again, bytes(&layer));
}

#[test]
fn a_file_that_ends_early_is_an_error() {
    let error = Writer::new(Vec::new()).append(Entry::file("f", 0o644, b"long"), &b"lo"[..]);
    assert!(format!("{:#}", error.unwrap_err()).contains("shorter"));
}

#[test]
fn a_damaged_member_is_noticed() {
    let mut layer = IndexedBlob::in_memory(&[file("f", noise(0, BLOCK_SIZE))]).unwrap();
    let Storage::Memory(bytes) = &mut layer.storage else { unreachable!() };
    bytes[BLOCK_SIZE / 2] ^= 1;
    assert!(Reader::open(&layer).unwrap().copy(0, &mut Vec::new()).is_err());
}

#[test]
fn each_part_of_a_split_change_has_its_folders() {
    let parts = split_by_size(layer("a/ a/b/ a/b/x=11 a/b/y=22 a/z=3 c=44"), 3);
    assert_eq!(parts, ["a/ a/b/ a/b/x=11", "a/ a/b/ a/b/y=22 a/z=3", "c=44"].map(layer));
}

#[test]
fn only_large_equal_files_become_links() {
    let large = vec![7; BLOCK_SIZE];
    let mut entries = layer("small=1 small-too=1");
    entries.extend(
        [("a", 0o644), ("b", 0o755), ("c", 0o644)]
            .map(|(path, mode)| Entry::file(path, mode, &large)),
    );
    link_duplicates(&mut entries);
    let links: Vec<_> =
        entries.into_iter().filter(|it| matches!(it.kind, Kind::HardLink(_))).collect();
    assert_eq!(links, layer("c=>a"));
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn gzip_and_the_index_find_the_same_content(
        sizes in prop::collection::vec((0..3usize, prop_oneof![0..3usize, 0..BLOCK_SIZE, BLOCK_SIZE - 600..BLOCK_SIZE]), 1..8),
    ) {
        let sizes = sizes.iter().map(|(blocks, tail)| blocks * BLOCK_SIZE + tail).enumerate();
        let files: Vec<_> = sizes.map(|(number, size)| file(&format!("f{number}"), noise(number, size))).collect();
        let layer = IndexedBlob::in_memory(&files).unwrap();
        prop_assert!(layer.index.members.iter().all(|member| member.inflated <= BLOCK_SIZE));

        let mut tar = tar::Archive::new(flate2::read::MultiGzDecoder::new(bytes(&layer)));
        let mut entries = tar.entries().unwrap();
        for (number, (_, content)) in files.iter().enumerate() {
            let mut streamed = Vec::new();
let mut indexed = Vec::new();
            entries.next().unwrap().unwrap().read_to_end(&mut streamed).unwrap();
            Reader::open(&layer).unwrap().copy(number, &mut indexed).unwrap();
            prop_assert!(streamed == *content && indexed == *content);
        }
    }
}

#[test]
fn our_layer_is_adopted_by_its_bytes_and_no_other_is() {
    let layer = sample();
    let adopted = hashed(index(bytes(&layer), layer.index.blob, layer.index.size).unwrap(), &layer);
    assert_eq!(
        (&adopted.members, &adopted.entries, adopted.diff_id),
        (&layer.index.members, &layer.index.entries, layer.index.diff_id)
    );
    for entry in (0..adopted.entries.len()).filter(|&it| adopted.entries[it].size() > 0) {
        assert_eq!(adopted.positions[entry], layer.index.positions[entry]);
    }

    // Well-formed members that are cut elsewhere, and a member that lies about its Adler-32.
    let mut tar = Vec::new();
    flate2::read::MultiGzDecoder::new(bytes(&layer)).read_to_end(&mut tar).unwrap();
    let recut: Vec<_> =
        tar.chunks(BLOCK_SIZE).flat_map(|chunk| gzip_member::encode(chunk).0).collect();
    let mut lying = bytes(&layer).to_vec();
    lying[20] ^= 1;
    for blob in [recut, lying] {
        assert!(index(blob.as_slice(), layer.index.blob, 0).is_err());
        assert_eq!(hashed(repack(blob.as_slice(), 0, Vec::new()).unwrap().0, &layer), layer.index);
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
fn a_layer_past_a_limit_is_refused_at_its_header() {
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
