//! Compares the locked wheels and sdists with the hashes in the project's `uv.lock` or `poetry.lock`.

use anyhow::{Result, bail};
use percent_encoding::percent_decode_str;

use crate::recipe::lock::Lock;
use crate::recipe::spec::{Ecosystem, Variant};

/// A file that the project's lock does not list, such as another GPU vendor's torch, is not compared.
pub fn check(variant: &Variant, lock: &Lock) -> Result<()> {
    let wheels = lock.packages(Ecosystem::Pypi).map(|wheel| (wheel.file_name(), wheel.digest));
    let sdists = lock.sources.iter().filter_map(|source| {
        Some((source.origin.file.as_ref()?.rsplit('/').next()?, source.digest))
    });
    for (name, digest) in wheels.chain(sdists) {
        // A direct address is locked as it was written.
        let name = &*percent_decode_str(name).decode_utf8_lossy();
        for stated in variant.layers.iter().filter_map(|layer| layer.declared.hashes.get(name)) {
            if let Some(first) = stated.first()
                && stated.iter().all(|hash| hash.value != digest)
            {
                bail!(
                    first
                        .error(format!("`{name}` is not the file that the project locked"))
                        .quote(&format!("the project's lock has {}\nthe index gives        {digest}", first.value))
                        .hint("check which index imgbuild asks; if you trust its file, lock the project again with uv or Poetry")
                );
            }
        }
    }
    Ok(())
}
