//! Tests damaged files, and formats that the installed compilers do not write. `tests/cli/check`
//! tests the output of real compilers.

use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::format::blob::tests::noise;
use crate::format::squashfs::pack;

fn binary_info(bytes: &Vec<u8>) -> BinaryInfo {
    BinaryInfo::parse(ByteRange::new(bytes, bytes.len() as u64)).unwrap().unwrap_or_default()
}

fn listing(bytes: &Vec<u8>) -> String {
    let binary_info = binary_info(bytes);
    assert_eq!(binary_info.damage, None);
    let codes: Vec<_> = binary_info.codes().iter().map(ToString::to_string).collect();
    codes.join(" ")
}

fn bundle(target: &str, size: usize) -> Vec<u8> {
    let id = format!("hipv4-amdgcn-amd-amdhsa--{target}");
    let table = pack![1u64, 200u64, size as u64, id.len() as u64];
    let mut bundle = [b"__CLANG_OFFLOAD_BUNDLE__", &table[..], id.as_bytes()].concat();
    bundle.resize(200, 0);
    // A reader that searched for the next bundle would find this.
    [bundle, b"CCOB".into(), noise(1, size - 4)].concat()
}

pub(super) fn compress(bundle: &[u8], version: u16, method: u16) -> Vec<u8> {
    let data = if method == 1 {
        zstd::bulk::compress(bundle, 1).unwrap()
    } else {
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bundle).unwrap();
        encoder.finish().unwrap()
    };
    let size = u32::try_from(bundle.len()).unwrap();
    let length = u32::try_from(data.len()).unwrap();
    let sizes = match version {
        1 => pack![size],
        2 => pack![length + 24, size],
        _ => pack![u64::from(length) + 32, u64::from(size)],
    };
    [b"CCOB".into(), pack![version, method], sizes, vec![0; 8], data].concat()
}

fn fat_binary() -> Vec<u8> {
    let entry = |kind: u16, sm: u32, flags: u64| {
        pack![
            kind,
            0x101u16,
            64u32,
            8u64,
            0u64,
            0u32,
            sm,
            0u64,
            flags,
            0u128,
            u64::from_le_bytes(*b".text.k\0")
        ]
    };
    let entries = [entry(2, 100, 0x20_0011), entry(1, 90, 0x10_0011), entry(8, 80, 0x11)].concat();
    [cuda::MAGIC, &pack![entries.len() as u64], &entries].concat()
}

#[test]
fn every_version_of_a_compressed_bundle_leads_to_the_next() {
    for (version, method) in [(1, 0), (1, 1), (2, 0), (2, 1), (3, 1)] {
        let first = compress(&bundle("gfx90a:xnack-", 400_000), version, method);
        let section = [first, vec![0; 5000], bundle("gfx10-3-generic", 9)].concat();
        assert_eq!(listing(&section), "gfx10-3-generic gfx90a:xnack-", "{version} {method}");
    }
}

#[test]
fn suffixes_are_read_and_linker_input_is_left_out() {
    assert_eq!(listing(&fat_binary()), "sm_100f compute_90a");
}

/// A container with one cubin for `sm_75`, which is `size` bytes once it is inflated.
fn packed_cubin(flags: u64, packed: &[u8], size: u64) -> Vec<u8> {
    let length = u32::try_from(packed.len()).unwrap();
    let padded = u64::from(length).next_multiple_of(8);
    let header = pack![
        2u16,
        0x101u16,
        64u32,
        padded,
        u64::from(length),
        0u32,
        75u32,
        0u64,
        flags,
        0u64,
        size
    ];
    let mut container = [cuda::MAGIC, &pack![64 + padded], &header, packed].concat();
    container.resize(container.len().next_multiple_of(8), 0);
    container
}

#[test]
fn a_compressed_cubin_counts_only_if_it_has_a_kernel() {
    for (section, expected) in [(b".text.", "sm_75"), (b".note.", "")] {
        let cubin = [&[0; 5000][..], section].concat();
        let zstd = zstd::bulk::compress(&cubin, 1).unwrap();
        // One zero, a match of 4 + 15 + 19 * 255 + 135 that repeats it, and six literals.
        let lz4 = [&[0x1f, 0, 1, 0][..], &[255; 19], &[135, 0x60], section].concat();
        assert_eq!(lz4::decompress(&lz4, cubin.len()), Some(cubin));
        assert_eq!(listing(&packed_cubin(0x8011, &zstd, 5006)), expected);
        assert_eq!(listing(&packed_cubin(0x2011, &lz4, 5006)), expected);
        // A cubin that cannot be decompressed may have a kernel.
        assert_eq!(listing(&packed_cubin(0x8011, &zstd[1..], 5006)), "sm_75");
        assert_eq!(listing(&packed_cubin(0x2011, &lz4[1..], 5006)), "sm_75");
    }
}

#[test]
fn a_container_is_found_among_constants_wherever_it_lies() {
    for before in [3, (1 << 20) - 4, 1 << 20] {
        let constants = [noise(1, before), fat_binary(), noise(2, 99), fat_binary()].concat();
        let mut found = 0;
        let range = ByteRange::new(&constants, constants.len() as u64);
        cuda::find_containers(range, &mut |_| found += 1).unwrap();
        assert_eq!(found, 2);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_is_a_fact_and_never_an_error(
        kind in 0..4usize,
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..40),
        cut in prop::option::weighted(0.2, any::<prop::sample::Index>()),
    ) {
        let mut bytes = match kind {
            0 => fat_binary(),
            1 => bundle("gfx90a", 9),
            2 => compress(&bundle("gfx90a", 9), 1, 1),
            _ => std::fs::read("/bin/true").unwrap(),
        };
        // An ELF file has its tables at its two ends.
        let length = bytes.len();
        for (at, byte) in changes {
            bytes[(length * 4096 + at.index(8192) - 2048) % length] = byte;
        }
        let states_its_length = bytes.starts_with(cuda::MAGIC) && has_true_length(&bytes);
        bytes.truncate(cut.map_or(length, |cut| cut.index(length)));
        let found = binary_info(&bytes);
        prop_assert!(found.damage.is_some() || !states_its_length || !(8..length).contains(&bytes.len()));
    }
}

/// Whether a fat binary still states its true length.
fn has_true_length(bytes: &[u8]) -> bool {
    crate::base::byte_range::read_le(&bytes[8..16]) == bytes.len() as u64 - 16
}
