//! Fuzzes the reader of a SIF's header, descriptors and JSON objects.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| imgbuild::fuzzing::sif(input));
