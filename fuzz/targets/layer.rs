//! Block gzip, and the tar of any tool.
#![no_main]

use imgbuild_fuzz::digest::Digest;
use imgbuild_fuzz::layer::{Index, Layer, Stack, Storage, adopt, repack};
use imgbuild_fuzz::squashfs::Squashfs;

libfuzzer_sys::fuzz_target!(|blob: &[u8]| {
    let size = blob.len() as u64;
    if let Ok(index) = adopt(blob, Digest::of(blob), size) {
        read_whole(index, blob.into());
    }
    let mut repacked = Vec::new();
    if let Ok((index, _)) = repack(blob, size, &mut repacked) {
        let adopted = adopt(&repacked[..], index.blob, index.size).expect("it is in our form");
        assert_eq!(adopted.members, index.members);
        read_whole(index, repacked);
    }
});

/// What was accepted must be readable, and must give a squashfs or an error.
fn read_whole(index: Index, blob: Vec<u8>) {
    let layer = Layer { index, storage: Storage::Memory(blob) };
    layer.hashed_index().expect("every file can be read");
    if let Ok(stack) = Stack::new(vec![layer.into()]) {
        _ = Squashfs::of(&stack).and_then(|it| it.write(&mut std::io::sink()));
    }
}
