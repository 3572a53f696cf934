//! The files that a folder brings only if `include` names them: credentials, finished images, and
//! what only this user's git settings ignore.

use std::io::Read;
use std::path::Path;

use bstr::ByteSlice;

use super::selection::git_output;
use crate::base::credentials;
use crate::format::oci::layout;

const CREDENTIAL_FILES: [&str; 15] = [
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
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
    "id_rsa",
];
/// Files of settings, which are withheld if they hold credentials.
const SETTINGS_FILES: [&str; 17] = [
    ".boto",
    ".condarc",
    ".docker/config.json",
    ".dockercfg",
    ".mambarc",
    ".npmrc",
    ".s3cfg",
    ".yarnrc.yml",
    "auth.json",
    "config.toml",
    "huggingface/stored_tokens",
    ".huggingface/stored_tokens",
    "kaggle.json",
    "pip.conf",
    "pip.ini",
    "rclone.conf",
    "uv.toml",
];
/// So are data files with one of these words in their name.
const SECRET_WORDS: [&str; 6] = ["credentials", "env", "key", "secret", "secrets", "token"];
const DATA_EXTENSIONS: [&str; 10] =
    ["", "cfg", "conf", "env", "ini", "json", "key", "toml", "txt", "yaml"];
/// Most files of a large project have one of these, and need not be opened to see if they are keys.
const NEVER_KEYS: [&str; 16] = [
    "c", "cc", "cpp", "cu", "h", "hpp", "jpg", "js", "md", "npy", "png", "py", "pyc", "rs", "rst",
    "wav",
];
const MAX_SECRET_FILE_SIZE: u64 = 64 << 10;
/// The keys in these folders are made for tests, which a build may run.
const TEST_FOLDERS: [&str; 7] =
    ["fixtures", "test", "test-data", "test_data", "testdata", "testing", "tests"];
/// The leavings of editors and other tools, which nobody misses in an image.
const LITTER_STARTS: [&str; 7] = [".#", "._", ".DS_Store", ".idea", ".nfs", ".vscode", "#"];
const LITTER_ENDINGS: [&str; 11] = [
    ".bak",
    ".direnv",
    ".iml",
    ".ipynb_checkpoints",
    ".orig",
    ".pyc",
    ".swo",
    ".swp",
    "Thumbs.db",
    "__pycache__",
    "~",
];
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
    /// Another user's image would have this file.
    PersonalRule,
}

impl Withheld {
    /// Says why the file or the folder at `path` is withheld, if its name and its kind tell.
    pub fn classify(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        if CREDENTIAL_FILES.contains(&name) || name.starts_with(".env.") && !is_example(name) {
            return Some(Self::Credentials);
        }
        is_image(path).then_some(Self::Image)
    }
}

pub fn is_litter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    LITTER_STARTS.iter().any(|start| name.starts_with(start))
        || LITTER_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Whether `file`, in the source's `folder`, is a private key or has settings with credentials.
pub fn holds_credentials(folder: &Path, file: &Path) -> bool {
    let extension = file.extension().unwrap_or_default();
    if NEVER_KEYS.iter().any(|known| extension == *known)
        || !file.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_SECRET_FILE_SIZE)
    {
        return false;
    }
    let is_settings = is_settings(file);
    let limit = if is_settings { MAX_SECRET_FILE_SIZE } else { 128 };
    let mut bytes = Vec::new();
    // A file that cannot be read is reported when the source is read.
    std::fs::File::open(file).and_then(|file| file.take(limit).read_to_end(&mut bytes)).ok();
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let heading = text.trim_start().lines().next().unwrap_or_default();
    (heading.starts_with("-----BEGIN ") && heading.contains("PRIVATE KEY")
        || is_settings && !heading.starts_with("#!") && credentials::are_in_settings(&text))
        && !is_test_fixture(folder, file)
}

fn is_example(name: &str) -> bool {
    EXAMPLE_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

fn is_settings(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let extension = file.extension().unwrap_or_default();
    let is_data = extension == "yml" || DATA_EXTENSIONS.iter().any(|known| extension == *known);
    let words: Vec<_> = name.split(['.', '-', '_']).collect();
    let is_example = EXAMPLE_ENDINGS.iter().any(|ending| words.contains(&&ending[1..]));
    SETTINGS_FILES.iter().any(|known| file.ends_with(known))
        || is_data && !is_example && words.iter().any(|word| SECRET_WORDS.contains(word))
}

/// A copy of a project without `.git` must give the same image, so there the folder alone decides.
fn is_test_fixture(folder: &Path, file: &Path) -> bool {
    let (Some(parent), Some(name)) = (file.parent(), file.file_name()) else { return false };
    let mut folders = parent.ancestors().take_while(|ancestor| ancestor.starts_with(folder));
    let tracked = || git_output(parent, &["ls-files", "--", &name.to_string_lossy()]);
    folders.any(|folder| TEST_FOLDERS.iter().any(|known| folder.ends_with(known)))
        && tracked().is_none_or(|tracked| !tracked.trim().is_empty())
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
