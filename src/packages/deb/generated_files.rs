//! Deals with the files that maintainer scripts make differently each time.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bstr::ByteSlice;

use crate::format::java_keystore;
use crate::format::tree::EPOCH;
use crate::system::host;

const JAVA_KEYSTORE: &str = "/etc/ssl/certs/java/cacerts";
/// The folder of each kind of random key, and a part of its files' names. Such a key belongs to one
/// machine. In an image, it would be known to everyone who can pull that image.
const KEYS: [(&str, &str); 5] = [
    ("/etc/dropbear", "_host_key"),
    ("/etc/munge", "munge.key"),
    ("/etc/ssh", "ssh_host_"),
    ("/etc/ssl/certs", "ssl-cert-snakeoil"),
    ("/etc/ssl/private", "ssl-cert-snakeoil"),
];

/// Runs `install`. Afterwards it removes the keys that are new, and takes the time out of Java's
/// certificates. What a base image brought stays as it is.
pub fn normalize_after(install: impl FnOnce() -> Result<()>) -> Result<()> {
    let old_keys = keys()?;
    let old_keystore = host::read_if_present(Path::new(JAVA_KEYSTORE))?;
    install()?;
    keys()?.difference(&old_keys).try_for_each(fs_err::remove_file)?;
    let keystore = host::read_if_present(Path::new(JAVA_KEYSTORE))?;
    if keystore != old_keystore
        && let Some(normalized) = keystore.and_then(|bytes| java_keystore::normalize(&bytes, EPOCH))
    {
        fs_err::write(JAVA_KEYSTORE, normalized)?;
    }
    Ok(())
}

/// Lists the keys, and the links to them that OpenSSL names by a hash.
fn keys() -> Result<BTreeSet<PathBuf>> {
    let mut keys = BTreeSet::new();
    for (folder, pattern) in KEYS {
        for name in host::list(Path::new(folder))? {
            let path = Path::new(folder).join(&name);
            let target = path.read_link().map_or(name, PathBuf::into_os_string);
            if target.as_encoded_bytes().contains_str(pattern) {
                keys.insert(path);
            }
        }
    }
    Ok(keys)
}
