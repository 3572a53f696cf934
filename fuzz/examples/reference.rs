//! Fuzzes the parser of image references.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| imgbuild::fuzzing::reference(input));
