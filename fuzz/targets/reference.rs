//! Image references.
#![no_main]

use imgbuild_fuzz::oci::{Name, Reference};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(reference) = text.parse::<Reference>() else { return };
    assert!(!reference.file_stem().contains('/'));
    if let Reference::Docker(name) | Reference::Oras(name) = reference {
        let again: Name = name.to_string().parse().expect("what is printed can be read");
        assert_eq!(again.to_string(), name.to_string());
    }
});
