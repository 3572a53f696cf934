//! A private state folder for apt, and how apt is run in it.
//!
//! Of the machine's own settings only those that reach a mirror are used: proxies, CAs, credentials.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Command, Output};

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use jiff::Timestamp;
use url::Url;

use super::pinned_apt::OwnApt;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::net::fetch::Fetcher;
use crate::storage::scratch::{Scratch, Work};
use crate::system::host;

const SETTINGS: &str = r#"
Dir::Etc::Main "/dev/null";
Dir::Etc::Parts "/dev/null";
Dir::Etc::SourceParts "/dev/null";
Dir::Etc::PreferencesParts "/dev/null";
APT::Architecture "amd64";
APT::Architectures { "amd64"; };
APT::Install-Recommends "false";
APT::Cmd::Pattern-Only "true";
APT::Sandbox::User "";
APT::Update::Error-Mode "any";
Acquire::ForceHash "SHA256";
Acquire::Languages "none";
Acquire::Retries "3";
Debug::NoLocking "true";
"#;

const PLACES: [(&str, &str); 6] = [
    ("Dir::Cache", "cache"),
    ("Dir::Etc::Preferences", "preferences"),
    ("Dir::Etc::SourceList", "repos.sources"),
    ("Dir::State", "state"),
    ("Dir::State::Lists", "lists"),
    ("Dir::State::Status", "status"),
];

/// Which of a repository's indexes to read.
#[derive(Clone, Copy, serde::Serialize)]
pub enum Listing {
    Binaries,
    Sources,
}

#[derive(serde::Serialize)]
pub struct AptRepo {
    pub name: String,
    pub address: Url,
    pub suites: Vec<String>,
    pub components: Vec<String>,
    pub key: Vec<u8>,
    /// The only key of those in `key` that may sign.
    pub fingerprint: Option<String>,
    pub accept_expired: bool,
    pub priority: Option<u16>,
    /// Those that the priority is for. Empty for all.
    pub packages: Vec<String>,
}

pub struct State {
    folder: PathBuf,
    pub repos: Vec<AptRepo>,
    /// The folder, locked: one solver uses it at a time.
    handle: File,
    /// Where nothing can be locked, the folder is this one.
    _private: Option<Work>,
    own_apt: Option<OwnApt>,
}

impl State {
    /// Fetches the repositories' indexes and checks their signatures. `status` is dpkg's.
    pub fn open(
        (fetcher, scratch): (&Fetcher<'_>, &Scratch),
        repos: Vec<AptRepo>,
        listing: Listing,
        status: &[u8],
    ) -> Result<Self> {
        let folder = scratch.index_folder(Digest::of_value(&(&repos, listing)))?;
        let handle = File::open(&folder)?;
        let private = handle.lock().is_err().then(|| scratch.work()).transpose()?;
        let (folder, handle) = match &private {
            Some(work) => (work.path.clone(), File::open(&work.path)?),
            None => (folder, handle),
        };
        let (network, own_apt) = match Command::new("apt-config")
            .args(["dump", "Acquire::http", "Acquire::https"])
            .output()
        {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                (OwnApt::settings().into(), Some(OwnApt::open(fetcher, scratch)?))
            }
            dump => (dump.context("cannot run apt")?.stdout, None),
        };
        let state = Self { folder, repos, handle, _private: private, own_apt };
        for name in ["cache/archives/partial", "lists/partial", "state"] {
            fs_err::create_dir_all(state.folder.join(name))?;
        }
        state.write("apt.conf", [&network, SETTINGS.as_bytes()].concat())?;
        state.write("status", status)?;
        state.write("preferences", "")?;
        state.write("repos.sources", state.sources(listing)?)?;

        let update = state.apt_get(["update", "--quiet"])?;
        if !update.status.success() {
            let said = update.stderr.to_str_lossy();
            let hint = if said.contains("is expired") {
                "to use an expired index, set `accept_expired = true` for the repository or in config.toml"
            } else if said.contains("is not bound") {
                "this apt refuses a key that is bound with SHA-1; lock on Debian 12, on Ubuntu 24.04, or on a machine with no apt"
            } else {
                "check the repository's address, `suites` and `key`, or name a mirror under `[mirrors]`"
            };
            bail!(Diagnostic::failure("apt cannot read the repositories").quote(&said).hint(hint));
        }
        Ok(state)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs_err::write(self.folder.join(name), content)?)
    }

    fn sources(&self, listing: Listing) -> Result<String> {
        let kind = if matches!(listing, Listing::Sources) { "deb-src" } else { "deb" };
        // apt splits a key's path at spaces and commas. A path through /proc has none.
        let folder = match self.folder.to_str() {
            Some(plain) if !plain.contains(|c: char| c.is_whitespace() || c == ',') => plain.into(),
            _ => format!("/proc/{}/fd/{}", std::process::id(), self.handle.as_raw_fd()),
        };
        let mut sources = String::new();
        for repo in &self.repos {
            let is_armored = repo.key.contains_str("-----BEGIN PGP PUBLIC KEY BLOCK-----");
            let key = format!("{}.{}", repo.name, if is_armored { "asc" } else { "gpg" });
            self.write(&key, &repo.key)?;
            writeln!(
                sources,
                "Types: {kind}\nURIs: {}\nSuites: {}",
                repo.address,
                repo.suites.join(" ")
            )?;
            if !repo.components.is_empty() {
                writeln!(sources, "Components: {}", repo.components.join(" "))?;
            }
            let check = if repo.accept_expired { "no" } else { "yes" };
            let signer = repo.fingerprint.as_deref().unwrap_or_default();
            writeln!(sources, "Signed-By: {folder}/{key} {signer}\nCheck-Valid-Until: {check}\n")?;
        }
        Ok(sources)
    }

    pub fn apt_get(
        &self,
        arguments: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>,
    ) -> Result<Output> {
        let mut command =
            self.own_apt.as_ref().map_or_else(|| Command::new("apt-get"), OwnApt::apt_get);
        command.env("APT_CONFIG", self.folder.join("apt.conf")).env("LC_ALL", "C");
        for (option, name) in PLACES {
            let mut setting = OsString::from(format!("{option}="));
            setting.push(self.folder.join(name));
            command.arg("-o").arg(setting);
        }
        command.args(arguments).output().context("cannot run apt")
    }

    /// The repository that an address from apt lies in, and the path there.
    pub fn locate(&self, address: &str) -> Result<(&str, String)> {
        let bare = |url: &Url| {
            let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
            format!("{}{}/", url.origin().ascii_serialization(), path.trim_end_matches('/'))
        };
        let file = bare(&address.parse()?);
        let paths = self
            .repos
            .iter()
            .filter_map(|repo| Some((repo, file.strip_prefix(&bare(&repo.address))?)));
        let (repo, path) =
            paths.min_by_key(|(_, path)| path.len()).context("apt used an unknown repository")?;
        Ok((&repo.name, path.trim_end_matches('/').into()))
    }

    /// apt's preferences for the repositories that have a priority. They go by a release's own
    /// fields, because mirrors put many repositories on one host.
    pub fn priorities(&self) -> Result<String> {
        let format = "$(REPO_URI)|$(ORIGIN)|$(LABEL)|$(CODENAME)|$(SUITE)";
        let targets = self.apt_get(["indextargets", "--format", format])?;
        let mut pins = Vec::new();
        for line in targets.stdout.to_str_lossy().lines() {
            let mut fields = line.split('|');
            let name = self.locate(fields.next().unwrap_or_default())?.0;
            let Some(repo @ AptRepo { priority: Some(priority), .. }) =
                self.repos.iter().find(|it| it.name == name)
            else {
                continue;
            };
            let stated = ["o", "l", "n", "a"]
                .iter()
                .zip(fields)
                .filter(|(_, it)| !it.is_empty() && !it.contains(['$', ',']));
            let release = stated
                .map(|(key, value)| format!("{key}={value}"))
                .reduce(|all, it| format!("{all},{it}"));
            let pin = release.map_or(
                format!("origin \"{}\"", repo.address.host_str().unwrap_or_default()),
                |it| format!("release {it}"),
            );
            let packages =
                if repo.packages.is_empty() { "*".into() } else { repo.packages.join(" ") };
            pins.push(format!("Package: {packages}\nPin: {pin}\nPin-Priority: {priority}\n\n"));
        }
        // The first pin of a package wins, and a repository's later suites are its newer ones.
        pins.reverse();
        Ok(pins.concat())
    }

    /// When each repository's newest index was made.
    pub fn dates(&self) -> Result<BTreeMap<String, Timestamp>> {
        let lists = self.folder.join("lists");
        let names = host::list(&lists)?;
        let targets = self.apt_get(["indextargets", "--format", "$(REPO_URI) $(FILENAME)"])?;
        let mut dates = BTreeMap::new();
        for (address, index) in
            targets.stdout.to_str_lossy().lines().filter_map(|it| it.split_once(' '))
        {
            // An index's file name starts as that of the release file which lists it.
            let lists_it = |name: &&str| {
                let start = name.strip_suffix("InRelease").or(name.strip_suffix("Release"));
                start.is_some_and(|start| index.contains(&format!("/{start}")))
            };
            let Some(release) = names.iter().filter_map(|name| name.to_str()).find(lists_it) else {
                continue;
            };
            let release = fs_err::read_to_string(lists.join(release))?;
            let date = release.lines().find_map(|line| line.strip_prefix("Date: "));
            if let Some(Ok(date)) =
                date.map(|date| jiff::fmt::rfc2822::parse(&date.replace("UTC", "+0000")))
            {
                let newest =
                    dates.entry(self.locate(address)?.0.to_owned()).or_insert(date.timestamp());
                *newest = date.timestamp().max(*newest);
            }
        }
        Ok(dates)
    }
}
