//! Fuzzes the squashfs reader.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| imgbuild::fuzzing::squashfs(input));
