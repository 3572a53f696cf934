//! The pinned uv, which comes from conda-forge like any other locked file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};
use bstr::ByteSlice;
use pep440_rs::Version;
use url::Url;

use super::Interpreter;
use crate::base::digest::Digest;
use crate::base::parallel::lock;
use crate::net::fetch::{Download, Fetcher};
use crate::packages::conda;
use crate::recipe::lock::Package;
use crate::storage::scratch::Scratch;
use crate::system::host;

const PINS: &str = include_str!("uv.toml");
const DEFAULT_INDEX_NOTE: (&str, &str) = ("default index", PINS);
/// What uv takes from the user's environment: the ways to reach an index, and no setting.
const PASSED_ON: [&str; 8] = [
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

/// uv and its libraries.
pub fn installer() -> impl Iterator<Item = &'static Package> {
    PACKAGES.iter()
}

/// uv on this machine.
pub struct Uv {
    tools: PathBuf,
    python: PathBuf,
    platform: String,
}

impl Uv {
    /// It chooses for `python`, and keeps files in `work`.
    pub fn open(fetcher: &Fetcher<'_>, python: &Interpreter, work: &Path) -> Result<Self> {
        let scratch = Scratch::open(&fetcher.config.scratch)?;
        let tools = scratch.tool(Digest::of(PINS), |folder| {
            fetcher.fetch_all(&Vec::from_iter(
                PACKAGES.iter().map(|it| Download::of(it, None, None)),
            ))?;
            conda::extract_together(
                PACKAGES.iter().map(|it| fetcher.store.blob_path(it.digest)),
                folder,
            )
        })?;
        Ok(Self { tools, python: python.write(work)?, platform: python.platform() })
    }

    /// `uv pip compile`, which runs no package's code: its Python refuses to.
    pub fn compile(&self) -> Command {
        let mut command = Command::new(self.tools.join("bin/uv"));
        let is_passed_on =
            |name: &std::ffi::OsStr| PASSED_ON.iter().any(|it| name.eq_ignore_ascii_case(it));
        command.env_clear().envs(host::variables().filter(|(name, _)| is_passed_on(name)));
        command
            .env("UV_CACHE_DIR", self.tools.with_file_name("cache"))
            .env("UV_HTTP_TIMEOUT", "180");
        // With no git to find, it cannot fetch a repository that some wheel names.
        command.env("PATH", &self.tools).env("UV_NO_WRAP", "1");
        command.args(["pip", "compile", "--no-build-isolation", "--no-header", "--quiet"]);
        command.args(["--system-certs", "--no-python-downloads", "--python"]);
        command.arg(&self.python).arg(format!("--python-platform=x86_64-{}", self.platform));
        command
    }
}

/// The index that uv uses when it is told of none.
pub fn default_index(fetcher: &Fetcher<'_>) -> Result<Url> {
    static ONE_ASKS: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_ASKS);
    if let Some(address) = known_default_index(fetcher) {
        return Ok(address);
    }
    let work = Scratch::open(&fetcher.config.scratch)?.work()?;
    let any = Interpreter { version: Version::new([3, 11]), is_free_threaded: false, glibc: 28 };
    let mut command = Uv::open(fetcher, &any, &work.path)?.compile();
    command
        .args(["--no-config", "--offline", "--emit-index-url", "-", "-o", "said.txt"])
        .current_dir(&work.path);
    let output = command.stdin(std::process::Stdio::null()).output().context("cannot run uv")?;
    let said = fs_err::read_to_string(work.path.join("said.txt"))
        .with_context(|| format!("uv failed: {}", output.stderr.as_bstr()))?;
    let address = said
        .lines()
        .find_map(|line| line.strip_prefix("--index-url "))
        .context("uv names no index")?;
    let address: Url = address.parse()?;
    fetcher.store.set_note(&DEFAULT_INDEX_NOTE, &address)?;
    Ok(address)
}

pub fn known_default_index(fetcher: &Fetcher<'_>) -> Option<Url> {
    fetcher.store.note(&DEFAULT_INDEX_NOTE)
}
