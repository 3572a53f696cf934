//! The user's settings. None of them changes an image's bytes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use url::Url;

use crate::diagnostic::Diagnostic;
use crate::host;
use crate::spec::{File, Location, Text};

const DEBIAN_SNAPSHOT: &str = "https://snapshot.debian.org/archive/";

pub struct Config {
    pub store: PathBuf,
    pub scratch: PathBuf,
    /// From a repository's name, or the start of an address, to the address to use instead.
    pub mirrors: BTreeMap<String, Url>,
    pub debian_snapshot: Option<Url>,
    pub accept_expired: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    store: Option<Text>,
    scratch: Option<Text>,
    mirrors: BTreeMap<String, Text>,
    debian_snapshot: Option<Snapshot>,
    accept_expired: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected `true`, `false` or an address in quotes")]
enum Snapshot {
    Used(bool),
    At(Url),
}

impl Config {
    pub fn load() -> Result<Self> {
        let keys = read_keys()?;
        let store = place("IMGBUILD_STORE", keys.store.as_ref())
            .or_else(|| Some(user_folder("XDG_CACHE_HOME", ".cache")?.join("imgbuild")));
        let Some(store) = store else {
            bail!(
                Diagnostic::bad_input("there is no place for the store, since `HOME` is not set")
                    .hint("set `IMGBUILD_STORE` to a folder")
            );
        };
        // /tmp is often memory, and unpacked images are large.
        let scratch = place("IMGBUILD_SCRATCH", keys.scratch.as_ref())
            .or_else(|| host::path_variable("TMPDIR"))
            .unwrap_or_else(|| "/var/tmp".into());
        let mirrors = keys.mirrors.iter().map(|(from, to)| match Url::parse(to) {
            Ok(url) if !url.cannot_be_a_base() => Ok((from.clone(), url)),
            _ => Err(Diagnostic::bad_input(format!("the mirror for `{from}` is not an address"))
                .hint(format!("in `{}`, start it with `https://` or `file:///`", to.place().file))),
        });
        Ok(Self {
            store: std::path::absolute(store)?,
            scratch: std::path::absolute(scratch)?,
            mirrors: mirrors.collect::<Result<_, _>>()?,
            debian_snapshot: match keys.debian_snapshot {
                None | Some(Snapshot::Used(true)) => Some(DEBIAN_SNAPSHOT.parse()?),
                Some(Snapshot::Used(false)) => None,
                Some(Snapshot::At(url)) => Some(url),
            },
            accept_expired: keys.accept_expired,
        })
    }
}

fn read_keys() -> Result<Keys> {
    let named = host::path_variable("IMGBUILD_CONFIG");
    let default = || Some(user_folder("XDG_CONFIG_HOME", ".config")?.join("imgbuild/config.toml"));
    let Some(path) = named.or_else(|| default().filter(|path| path.exists())) else {
        return Ok(Keys::default());
    };
    let bytes = fs_err::read(&path).context(Diagnostic::bad_input("cannot read the settings"))?;
    Ok(File::new(Location::Disk(path), &bytes)?.parse()?)
}

fn user_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    host::path_variable(variable).or_else(|| Some(host::path_variable("HOME")?.join(in_home)))
}

fn place(variable: &str, key: Option<&Text>) -> Option<PathBuf> {
    host::path_variable(variable).or_else(|| {
        match (key?.strip_prefix("~/"), key?.locate(&key?.value)) {
            (Some(in_home), _) => Some(host::path_variable("HOME")?.join(in_home)),
            (None, Location::Disk(path) | Location::Catalogue(path)) => Some(path),
        }
    })
}
