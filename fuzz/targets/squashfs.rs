//! A squashfs's tree, and both ends of each file.
#![no_main]

use imgbuild_fuzz::region::Region;
use imgbuild_fuzz::squashfs::Listing;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let bytes = bytes.to_vec();
    let image = Region::new(&bytes, bytes.len() as u64);
    let Ok(listing) = Listing::of(image) else { return };
    let reader = listing.contents.reader(image);
    for (number, entry) in listing.entries.iter().enumerate().filter(|(_, it)| it.size() > 0) {
        let source = reader.file(number);
        let file = Region::new(&source, entry.size());
        _ = (file.head(8192), file.read(entry.size() - 1, 1));
    }
});
