//! Reads the keys with which `push` signs an image and `pull` verifies it.

use std::path::Path;

use anyhow::{Context as _, Result};

use crate::base::diagnostic::Diagnostic;
use crate::format::signature::{PrivateKey, PublicKey};
use crate::system::host;

pub fn read_public(path: &Path) -> Result<PublicKey> {
    read(path, PublicKey::parse)
}

pub fn read_private(path: &Path) -> Result<PrivateKey> {
    let password = host::text_variable("COSIGN_PASSWORD").unwrap_or_default();
    read(path, |text| PrivateKey::parse(text, &password))
}

fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let text = fs_err::read(path).context(Diagnostic::bad_input("cannot read the key"))?;
    parse(&text).with_context(|| format!("cannot use the key `{}`", path.display()))
}
