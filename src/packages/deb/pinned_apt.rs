//! An apt for machines that have none, from pinned Debian packages.
//!
//! Its programs run through their own loader, and so need no namespace and none of the machine's
//! libraries. They see its network, proxies and CAs as any program does.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::archive::with_member;
use crate::base::digest::Digest;
use crate::net::fetch::{Download, Fetcher};
use crate::recipe::lock::Package;
use crate::storage::scratch::Scratch;
use crate::system::host;

const PINS: &str = include_str!("pinned_apt.toml");
const PROGRAMS: [&str; 3] = ["apt-config", "apt-get", "gpgv"];
const METHODS: [&str; 6] = ["copy", "file", "gpgv", "http", "https", "store"];
/// It lies one folder below the root, and starts the program of its own name in `$folder`.
const STARTER: &str = r#"
cd "${0%/*}/.." || exit
exec lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 --inhibit-cache \
    --library-path lib/x86_64-linux-gnu:usr/lib/x86_64-linux-gnu "$folder/${0##*/}" "$@"
"#;
/// Paths count from the root, where each program starts.
const SETTINGS: &str = r#"
APT::System "Debian dpkg interface";
Dir::Bin::Methods "./methods";
Dir::Bin::apt-key "./usr/bin/apt-key";
Dir::dpkg::cputable "./usr/share/dpkg/cputable";
Dir::dpkg::tupletable "./usr/share/dpkg/tupletable";
"#;

#[derive(Deserialize)]
struct Pins {
    date: jiff::Timestamp,
    packages: Vec<Package>,
}

pub struct OwnApt {
    root: PathBuf,
}

impl OwnApt {
    pub fn open(fetcher: &Fetcher<'_>, scratch: &Scratch) -> Result<Self> {
        let root = scratch.tool(Digest::of_value(&(PINS, STARTER, PROGRAMS, METHODS)), |root| {
            let Pins { date, packages } = toml::from_str(PINS)?;
            fetcher.fetch_all(&Vec::from_iter(
                packages.iter().map(|it| Download::of(it, None, Some(date))),
            ))?;
            for package in packages {
                with_member(&fetcher.store.blob_path(package.digest), "data.tar", |mut tar| {
                    Ok(tar.unpack(root)?)
                })?;
            }
            write_starters(&root.join("programs"), "usr/bin", &PROGRAMS)?;
            write_starters(&root.join("methods"), "usr/lib/apt/methods", &METHODS)
        });
        Ok(Self { root: root.context("this machine has no apt, and none could be fetched")? })
    }

    pub fn settings() -> String {
        let authorities = openssl_probe::probe().cert_file;
        let authorities =
            authorities.map(|it| format!("Acquire::https::CaInfo \"{}\";", it.display()));
        authorities.unwrap_or_default() + SETTINGS
    }

    pub fn apt_get(&self) -> Command {
        let mut command = Command::new(self.root.join("programs/apt-get"));
        // apt-key is a script, which looks for gpgv there, and for the usual tools.
        let mut path = std::ffi::OsString::from("./programs:");
        path.push(host::variable("PATH").unwrap_or_default());
        command.env("PATH", path).env_remove("LD_PRELOAD");
        command
    }
}

fn write_starters(folder: &Path, programs_in: &str, names: &[&str]) -> Result<()> {
    fs_err::create_dir(folder)?;
    for path in names.iter().map(|name| folder.join(name)) {
        fs_err::write(&path, format!("#!/bin/sh\nfolder={programs_in}{STARTER}"))?;
        fs_err::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
    }
    Ok(())
}
