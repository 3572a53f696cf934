//! The files that a folder brings only if `include` names them: credentials, and finished images.

use std::io::Read;
use std::path::Path;

use crate::base::credentials;
use crate::format::oci::layout;

const CREDENTIAL_FILES: [&str; 14] = [
    ".aws",
    ".env",
    ".envrc",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".netrc",
    ".pgpass",
    ".pypirc",
    ".ssh",
    "_netrc",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
];
/// The settings of imgbuild and of package managers, which are withheld if they hold credentials.
const SETTINGS_FILES: [&str; 5] = [".condarc", ".mambarc", "config.toml", "pip.conf", "uv.toml"];
/// `.env.local` holds values, but `.env.example` only shows which to set.
const EXAMPLE_ENDINGS: [&str; 4] = [".dist", ".example", ".sample", ".template"];
/// The extension of each kind of file that imgbuild writes, and what such a file has at which offset.
const SIGNATURES: [(&str, usize, &[u8]); 3] =
    [("bundle", 0, b"bundle.json\0"), ("sif", 32, b"SIF_MAGIC"), ("sqsh", 0, b"hsqs")];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Withheld {
    Credentials,
    /// An image or a bundle. If it were a part of a source, each build would change that source.
    Image,
}

impl Withheld {
    /// Says why the file or the folder at `path` is withheld, if it is.
    pub fn classify(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let is_example = || EXAMPLE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        if CREDENTIAL_FILES.contains(&name)
            || name.starts_with(".env.") && !is_example()
            || SETTINGS_FILES.contains(&name) && holds_credentials(path)
        {
            return Some(Self::Credentials);
        }
        is_image(path).then_some(Self::Image)
    }
}

/// A file that cannot be read is reported when the source is read.
fn holds_credentials(path: &Path) -> bool {
    path.is_file()
        && std::fs::read(path)
            .is_ok_and(|bytes| credentials::are_in(&String::from_utf8_lossy(&bytes)))
}

/// Other programs use the same extensions for data, so the content decides.
fn is_image(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    if extension == "oci" {
        return path.join(layout::MARKER).exists();
    }
    SIGNATURES.iter().any(|(known, offset, signature)| {
        let mut start = [0; 64];
        extension == *known
            && path.is_file()
            && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start[*offset..].starts_with(signature)
    })
}
