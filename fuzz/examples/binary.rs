//! Fuzzes the parsers of ELF files, CUDA's fat binaries and AMD's bundles.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| imgbuild::fuzzing::binary(input));
