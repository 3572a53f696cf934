//! ELF files, CUDA's fat binaries and AMD's bundles.
#![no_main]

use imgbuild_fuzz::binary::Facts;
use imgbuild_fuzz::region::Region;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let bytes = bytes.to_vec();
    Facts::of(Region::new(&bytes, bytes.len() as u64)).expect("damage is a fact, not an error");
});
