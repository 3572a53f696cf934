//! Fuzzes the readers of gzip members and of tar archives.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| imgbuild::fuzzing::blob(input));
