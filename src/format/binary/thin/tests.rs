//! Properties of thinning. `tests/cli/stacks/thin.rs` tests it on the output of real compilers.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::BinaryInfo;
use super::super::amd::{COMPRESSED_MAGIC, CompressedBundle, PLAIN_MAGIC, Table};
use super::super::cuda::{MAGIC, read_entries};
use super::super::tests::compress;
use super::*;
use crate::base::target::{Fit, GpuCode};
use crate::format::blob::tests::noise;
use crate::format::fuzzing::thinned;
use crate::format::squashfs::pack;

const SUFFIX_A: u64 = 0x10_0000;
const AMD_IDS: [&str; 6] =
    ["gfx908", "gfx90a:xnack+", "gfx90a:xnack-", "gfx1100", "gfx11-generic", "gfx942"];

fn range(bytes: &Vec<u8>) -> ByteRange<'_> {
    ByteRange::new(bytes, bytes.len() as u64)
}

/// An entry is its kind, its architecture and its flags.
fn container(entries: &[(u16, u32, u64)]) -> Vec<u8> {
    let encode = |(number, &(kind, sm, flags)): (usize, &(u16, u32, u64))| {
        let payload = [b".text.k\0".to_vec(), noise(number, 8 * number)].concat();
        let header =
            pack![kind, 0x101u16, 64u32, payload.len() as u64, 0u64, 0u32, sm, 0u64, flags, 0u128];
        [header, payload].concat()
    };
    let entries: Vec<u8> = entries.iter().enumerate().flat_map(encode).collect();
    [MAGIC, &pack![entries.len() as u64], &entries].concat()
}

fn bundle(targets: &[&str]) -> Vec<u8> {
    let host = "host-x86_64-unknown-linux-gnu-";
    let mut table =
        [PLAIN_MAGIC, &pack![targets.len() as u64 + 1, 4096u64, 0u64, host.len() as u64]].concat();
    table.extend(host.as_bytes());
    let mut objects = Vec::new();
    for (number, target) in targets.iter().enumerate() {
        let id = format!("hipv4-amdgcn-amd-amdhsa--{target}");
        objects.resize(objects.len().next_multiple_of(4096), 0);
        table.extend(pack![4096 + objects.len() as u64, 5000 + number as u64, id.len() as u64]);
        table.extend(id.as_bytes());
        objects.extend(noise(number + 1, 5000 + number));
    }
    table.resize(4096, 0);
    [table, objects].concat()
}

/// Each entry of the container at the start of `bytes`.
fn cuda_entries(bytes: &Vec<u8>) -> Vec<(Option<GpuCode>, Vec<u8>)> {
    let entries = read_entries(range(bytes)).unwrap().into_iter();
    entries.map(|entry| (entry.code, entry.whole.head(u64::MAX).unwrap())).collect()
}

/// Each entry of the bundle at the start of `bytes`.
fn amd_entries(bytes: &Vec<u8>) -> Vec<(Option<GpuCode>, Vec<u8>)> {
    let plain = if bytes.starts_with(COMPRESSED_MAGIC) {
        let bundle = CompressedBundle::read(range(bytes)).unwrap().unwrap();
        let data = bundle.data.reader();
        match bundle.method {
            1 => zstd::decode_all(data).unwrap(),
            _ => {
                std::io::Read::bytes(std::io::BufReader::new(flate2::read::ZlibDecoder::new(data)))
                    .map(Result::unwrap)
                    .collect()
            }
        }
    } else {
        bytes.clone()
    };
    let entries = Table::read(&plain).unwrap().entries;
    entries
        .iter()
        .map(|entry| (entry.code(), range(&plain).read(entry.offset, entry.size).unwrap()))
        .collect()
}

fn best_fit(entries: &[(Option<GpuCode>, Vec<u8>)], device: &Target) -> Option<Fit> {
    entries.iter().filter_map(|(code, _)| Some(code.as_ref()?.fit(device))).max()
}

fn listing(bytes: &[u8], target: &str) -> String {
    let thinned = thinned(bytes, &target.parse().unwrap());
    let binary_info = BinaryInfo::parse(range(&thinned)).unwrap().unwrap();
    binary_info.codes().iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_generation_s_cubins_stay_and_ptx_only_where_it_is_needed() {
    let all = container(&[
        (2, 75, 0),
        (2, 80, 0),
        (2, 86, 0),
        (1, 80, 0),
        (2, 90, SUFFIX_A),
        (2, 100, SUFFIX_A),
    ]);
    assert_eq!(listing(&all, "sm_80"), "sm_80 sm_86");
    assert_eq!(listing(&all, "sm_90"), "sm_90a");
    assert_eq!(listing(&all, "sm_100"), "sm_100a compute_80");
    assert_eq!(listing(&all, "sm_120"), "compute_80");
    assert_eq!(thinned(&all, &"sm_70".parse().unwrap()), all);
    let with_volta = [container(&[(2, 70, 0)]), all.clone()].concat();
    assert_eq!(listing(&with_volta, "sm_70"), "sm_70 sm_75");
    assert_eq!(thinned(&all, &"gfx90a".parse().unwrap()), all);
}

#[test]
fn a_processor_s_code_objects_stay_in_every_kind_of_bundle_but_the_first_version() {
    let plain = bundle(&AMD_IDS);
    for bytes in
        [compress(&plain, 2, 0), compress(&plain, 2, 1), compress(&plain, 3, 1), plain.clone()]
    {
        assert_eq!(listing(&bytes, "gfx90a"), "gfx90a:xnack+ gfx90a:xnack-");
        assert_eq!(listing(&bytes, "gfx90a:xnack-"), "gfx90a:xnack-");
        assert_eq!(listing(&bytes, "gfx1100"), "gfx11-generic gfx1100");
        assert_eq!(listing(&[bytes, bundle(&["gfx1200"])].concat(), "gfx1200"), "gfx1200 gfx908");
    }
    let first_version = compress(&plain, 1, 1);
    assert_eq!(thinned(&first_version, &"gfx90a".parse().unwrap()), first_version);
}

#[test]
fn a_file_with_a_part_that_is_not_understood_stays_as_it_is() {
    for (good, target) in
        [(container(&[(2, 75, 0), (2, 80, 0)]), "sm_80"), (bundle(&AMD_IDS), "gfx90a")]
    {
        let target = target.parse().unwrap();
        let bytes = [&good[..], b"something else"].concat();
        assert_ne!(thinned(&good, &target), good);
        assert_eq!(thinned(&bytes, &target), bytes);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(19),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_container_serves_the_target_and_its_successors_as_before(
        entries in prop::collection::vec(
            (prop::sample::select(&[1u16, 2, 2, 8][..]), prop::sample::select(&[75u32, 80, 86, 89, 90, 100, 103, 120][..]), prop::sample::select(&[0, 0, SUFFIX_A][..])),
            1..8,
        ),
        devices in prop::sample::select(&[["sm_80", "sm_89"], ["sm_86", "sm_89"], ["sm_90", "sm_90"], ["sm_100", "sm_103"]][..]),
    ) {
        let devices: [Target; 2] = devices.map(|name| name.parse().unwrap());
        let bytes = container(&entries);
        let before = cuda_entries(&bytes);
        let after = cuda_entries(&thinned(&bytes, &devices[0]));
        prop_assert!(!after.is_empty() && after.iter().all(|entry| before.contains(entry)));
        prop_assert!(before.iter().all(|entry| entry.0.is_some() || after.contains(entry)));
        for device in &devices {
            prop_assert_eq!(best_fit(&after, device), best_fit(&before, device));
        }
    }

    #[test]
    fn a_bundle_keeps_exactly_the_bytes_that_the_target_can_load(
        ids in prop::sample::subsequence(&AMD_IDS[..], 1..=6).prop_shuffle(),
        form in prop::option::of((2..4u16, 0..2u16)),
        target in prop::sample::select(&["gfx90a", "gfx90a:xnack+", "gfx1100", "gfx1030"][..]),
    ) {
        let target = target.parse().unwrap();
        let bytes = form.map_or_else(|| bundle(&ids), |(version, method)| compress(&bundle(&ids), version, method));
        let mut expected = amd_entries(&bytes);
        if best_fit(&expected, &target) != Some(Fit::No) {
            expected.retain(|(code, _)| code.as_ref().is_none_or(|code| code.fit(&target) != Fit::No));
        }
        prop_assert_eq!(amd_entries(&thinned(&bytes, &target)), expected);
    }

    #[test]
    fn damaged_input_keeps_the_promises_that_the_fuzzer_checks(
        kind in 0..3usize,
        changes in prop::collection::vec((0..400usize, any::<u8>()), 0..4),
    ) {
        let mut bytes = match kind {
            0 => container(&[(2, 75, 0), (1, 80, 0), (2, 80, 0), (8, 80, 0), (2, 90, 0)]),
            1 => bundle(&AMD_IDS),
            _ => compress(&bundle(&AMD_IDS), 3, 1),
        };
        for (at, byte) in changes {
            bytes[at] = byte;
        }
        crate::format::fuzzing::thin(&bytes);
    }
}
