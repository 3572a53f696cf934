//! From a repository's name to an address: `[mirrors]` first, then the machine's own set-up, then the
//! ecosystem's default.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use url::Url;

use super::{Fetcher, Gateway, system_mirrors};
use crate::base::diagnostic::Diagnostic;
use crate::recipe::lock::{CONDA_FORGE, PYPI};
use crate::recipe::spec::DEBIAN_REPOS;
use crate::system::config::Config;
use crate::system::host;

type Finder = dyn Fn(&Fetcher<'_>) -> Result<Url> + Sync;
type Maker = dyn Fn(&Fetcher<'_>, &std::fs::File) -> Result<()> + Sync;

pub enum Origin {
    Url(Url),
    /// An address that only its gateway can reach.
    Guarded(Url, Arc<dyn Gateway>),
    /// Its address has to be looked up.
    Found(Box<Finder>),
    /// No server has it as a file, and this writes it.
    Made(Box<Maker>),
    Repo {
        name: String,
        /// What its recipe gives. Debian's repositories and conda-forge have none.
        address: Option<Url>,
        path: String,
        /// When the index that listed the file was made.
        date: Option<Timestamp>,
    },
}

impl Origin {
    pub(super) fn gateway(&self) -> Option<&dyn Gateway> {
        match self {
            Self::Guarded(_, gateway) => Some(&**gateway),
            _ => None,
        }
    }
}

pub struct Mirrors<'a> {
    config: &'a Config,
    debian: OnceLock<BTreeMap<&'static str, Url>>,
    conda_forge: OnceLock<Url>,
}

impl<'a> Mirrors<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config, debian: OnceLock::new(), conda_forge: OnceLock::new() }
    }

    /// Applies the longest `[mirrors]` entry that `url` starts with.
    pub fn redirect(&self, url: &Url) -> Url {
        let redirected = self.config.mirrors.iter().rev().find_map(|(from, to)| {
            let rest = url
                .as_str()
                .strip_prefix(from.trim_end_matches('/'))
                .filter(|_| from.contains("://"))?;
            let address = format!("{}{rest}", to.as_str().trim_end_matches('/'));
            (rest.is_empty() || rest.starts_with('/')).then(|| address.parse().ok())?
        });
        redirected.unwrap_or_else(|| url.clone())
    }

    /// Where to read a repository's current index.
    pub fn repo(&self, name: &str, address: Option<&Url>) -> Result<Url> {
        let now = Timestamp::try_from(host::now())?;
        match self.mirror(name, address).or_else(|| self.snapshot(name, now)) {
            Some(url) => Ok(url),
            None => bail!(no_address(name)),
        }
    }

    /// The addresses to try for a locked file of a repository, in order.
    pub fn addresses(
        &self,
        name: &str,
        address: Option<&Url>,
        path: &str,
        date: Option<Timestamp>,
    ) -> Result<Vec<Url>> {
        let mut repos = Vec::from_iter(self.mirror(name, address));
        if let (None, Some(date)) = (address, date) {
            // An index reaches the snapshot service some hours after it is made.
            let dates = [date, date.saturating_add(SignedDuration::from_hours(24))?];
            repos.extend(dates.into_iter().filter_map(|date| self.snapshot(name, date)));
        }
        if repos.is_empty() {
            bail!(no_address(name));
        }
        Ok(repos.iter().map(|repo| join(repo, path)).collect())
    }

    /// `None` if neither the settings, the recipe nor the machine has an address for it.
    pub fn mirror(&self, name: &str, address: Option<&Url>) -> Option<Url> {
        match (self.config.mirrors.get(name), address) {
            (Some(mirror), _) => Some(mirror.clone()),
            (None, Some(address)) => Some(self.redirect(address)),
            (None, None) if name == CONDA_FORGE => {
                Some(self.conda_forge.get_or_init(|| system_mirrors::channel(name)).clone())
            }
            (None, None) if name == PYPI => system_mirrors::pypi(),
            (None, None) if DEBIAN_REPOS.contains(&name) => {
                self.debian.get_or_init(system_mirrors::debian).get(name).cloned()
            }
            (None, None) => Some(self.redirect(&system_mirrors::channel(name))),
        }
    }

    fn snapshot(&self, name: &str, date: Timestamp) -> Option<Url> {
        let service = self.config.debian_snapshot.as_ref()?;
        Some(join(service, &format!("{name}/{}", date.strftime("%Y%m%dT%H%M%SZ"))))
    }
}

fn no_address(name: &str) -> Diagnostic {
    Diagnostic::bad_input(format!("this machine knows no address for the repository `{name}`"))
        .hint(format!("add `{name} = \"https://…\"` under `[mirrors]` in imgbuild's config.toml"))
}

/// The address of `path` under `base`.
pub fn join(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().extend(path.split('/'));
    }
    // Object stores read a plus as a space. apt escapes it too.
    url.set_path(&url.path().replace('+', "%2b"));
    url
}

/// An address for messages, without what could be a secret.
pub fn redacted(url: &Url) -> String {
    let mut url = url.clone();
    url.set_password(None).and(url.set_username("")).ok();
    url.set_query(None);
    // conda's tokens stand in the path, as `/t/TOKEN/`.
    match url
        .as_str()
        .split_once("/t/")
        .and_then(|(start, rest)| Some((start, rest.split_once('/')?.1)))
    {
        Some((start, rest)) => format!("{start}/t/***/{rest}"),
        None => url.into(),
    }
}
