//! The pinned uv, which comes from conda-forge like any other locked file.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use bstr::ByteSlice;
use pep440_rs::Version;
use url::Url;

use super::Interpreter;
use crate::base::digest::Digest;
use crate::base::parallel::lock;
use crate::net::fetch::{Download, Fetcher};
use crate::net::stall;
use crate::packages::conda;
use crate::recipe::lock::Package;
use crate::storage::scratch::Scratch;
use crate::system::host;

const PINS: &str = include_str!("uv.toml");
const DEFAULT_INDEX_NOTE: (&str, &str) = ("default index", PINS);
/// uv inherits the variables that it needs to reach an index, and none of the user's settings.
const INHERITED_VARIABLES: [&str; 8] = [
    "ALL_PROXY",
    "HOME",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "NETRC",
    "NO_PROXY",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
];

static PACKAGES: LazyLock<Vec<Package>> = LazyLock::new(|| {
    let pins: BTreeMap<String, _> = toml::from_str(PINS).expect("the pins are valid");
    pins.into_values().next().expect("there are pins")
});

/// Returns the conda packages of uv and its libraries.
pub fn pinned_packages() -> impl Iterator<Item = &'static Package> {
    PACKAGES.iter()
}

/// uv on this machine.
pub struct Uv {
    tools: PathBuf,
    python: PathBuf,
    platform: String,
    timeout: Duration,
}

impl Uv {
    /// Fetches uv if needed. It will resolve for `python`, whose stub is written into `work`.
    pub fn open(fetcher: &Fetcher<'_>, python: &Interpreter, work: &Path) -> Result<Self> {
        let scratch = Scratch::open(&fetcher.config.scratch)?;
        let tools = scratch.tool_folder(Digest::from_content(PINS), |folder| {
            let downloads: Vec<_> = PACKAGES
                .iter()
                .map(|package| Download::from_package(package, None, None))
                .collect();
            fetcher.fetch_all(&downloads)?;
            let files = PACKAGES.iter().map(|package| fetcher.store.blob_path(package.digest));
            conda::extract_all_into(files, folder)
        })?;
        Ok(Self {
            tools,
            python: python.write_stub(work)?,
            platform: python.platform(),
            timeout: stall::timeout()?,
        })
    }

    /// Returns `uv pip compile`. It runs no package's code, because its Python is a stub.
    pub fn pip_compile(&self) -> Command {
        let mut command = Command::new(self.tools.join("bin/uv"));
        let is_inherited = |name: &OsStr| {
            INHERITED_VARIABLES.iter().any(|inherited| name.eq_ignore_ascii_case(inherited))
        };
        command.env_clear().envs(host::variables().filter(|(name, _)| is_inherited(name)));
        command
            .env("UV_CACHE_DIR", self.tools.with_file_name("cache"))
            .env("UV_HTTP_TIMEOUT", self.timeout.as_secs().to_string());
        // With no git to find, uv cannot fetch a repository that some wheel names.
        command.env("PATH", &self.tools).env("UV_NO_WRAP", "1");
        command.args(["pip", "compile", "--no-build-isolation", "--no-header", "--quiet"]);
        command.args(["--system-certs", "--no-python-downloads", "--python"]);
        command.arg(&self.python).arg(format!("--python-platform=x86_64-{}", self.platform));
        command
    }
}

/// Returns the index that uv uses by default. uv is run once to learn it, and the store keeps it.
pub fn default_index(fetcher: &Fetcher<'_>) -> Result<Url> {
    static LOOKUP: Mutex<()> = Mutex::new(());
    let _guard = lock(&LOOKUP);
    if let Some(address) = cached_default_index(fetcher) {
        return Ok(address);
    }
    let work = Scratch::open(&fetcher.config.scratch)?.work_folder()?;
    let python = Interpreter { version: Version::new([3, 11]), is_free_threaded: false, glibc: 28 };
    let mut command = Uv::open(fetcher, &python, &work.path)?.pip_compile();
    command
        .args(["--no-config", "--offline", "--emit-index-url", "-", "-o", "requirements.txt"])
        .current_dir(&work.path);
    let output = command.stdin(Stdio::null()).output().context("cannot run uv")?;
    let requirements = fs_err::read_to_string(work.path.join("requirements.txt"))
        .with_context(|| format!("uv failed: {}", output.stderr.as_bstr()))?;
    let address = requirements
        .lines()
        .find_map(|line| line.strip_prefix("--index-url "))
        .context("uv names no index")?;
    let address: Url = address.parse()?;
    fetcher.store.set_note(&DEFAULT_INDEX_NOTE, &address)?;
    Ok(address)
}

/// Returns uv's default index if the store has it, and runs nothing.
pub fn cached_default_index(fetcher: &Fetcher<'_>) -> Option<Url> {
    fetcher.store.note(&DEFAULT_INDEX_NOTE)
}
