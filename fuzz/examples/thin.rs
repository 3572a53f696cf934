//! Fuzzes the code that cuts other GPUs' code out of a binary.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| imgbuild::fuzzing::thin(input));
