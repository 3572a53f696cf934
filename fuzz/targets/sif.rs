//! A SIF's header, descriptors and JSON objects.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = imgbuild_fuzz::sif::describe(&mut std::io::Cursor::new(bytes));
});
