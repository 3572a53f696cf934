//! Reads the pages of a package index. A lock has a file's name, and its address is looked up here.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use url::Url;

use super::uv;
use crate::base::diagnostic::Diagnostic;
use crate::net::fetch::{Fetcher, Missing, join};
use crate::recipe::lock::{PYPI, RepoRequest};
use crate::recipe::spec::Ecosystem;
use crate::system::host;

const SDIST_ENDINGS: [&str; 5] = [".tar.gz", ".tgz", ".zip", ".tar.bz2", ".tar.xz"];

#[derive(Clone)]
pub struct Index {
    pub name: String,
    /// What its recipe gives. The default index has none.
    pub address: Option<Url>,
    pub is_flat: bool,
}

pub struct Link {
    pub file: String,
    pub url: Url,
}

impl Index {
    pub fn new(name: &str, declared: Option<&RepoRequest>) -> Self {
        let address = declared.and_then(RepoRequest::url);
        Self { name: name.into(), address, is_flat: declared.is_some_and(|repo| repo.flat) }
    }

    /// The declared indexes that may serve any package, in the order in which they are asked.
    pub fn general(declared: &BTreeMap<String, RepoRequest>) -> Vec<Self> {
        let mut general: Vec<_> =
            declared.iter().filter(|(_, repo)| repo.packages.is_empty()).collect();
        general.sort_by_key(|(_, repo)| !repo.first);
        general.into_iter().map(|(name, repo)| Self::new(name, Some(repo))).collect()
    }

    /// The index that `project` is tied to, or else all that may have it.
    pub fn serving(declared: &BTreeMap<String, RepoRequest>, project: &str) -> Vec<Self> {
        match declared.iter().find(|(_, repo)| repo.packages.iter().any(|it| it == project)) {
            Some((name, repo)) => vec![Self::new(name, Some(repo))],
            None => [Self::general(declared), vec![Self::new(PYPI, None)]].concat(),
        }
    }

    pub fn root(&self, fetcher: &Fetcher<'_>) -> Result<Url> {
        match fetcher.mirrors.mirror(&self.name, self.address.as_ref()) {
            Some(url) => Ok(url),
            None if self.name == PYPI => uv::default_index(fetcher),
            None => Err(anyhow!("the index `{}` has no address", self.name)),
        }
    }

    /// The page that lists `project`'s files, and where its links count from. It may be empty.
    pub fn page(&self, fetcher: &Fetcher<'_>, project: &str) -> Result<(Url, String)> {
        let root = self.root(fetcher)?;
        let url = if self.is_flat { root } else { join(&root, &format!("{project}/")) };
        if let Ok(path) =
            url.to_file_path().and_then(|it| (url.scheme() == "file").then_some(it).ok_or(()))
        {
            return local_page(&path);
        }
        match fetcher.page(&url) {
            Err(error) if error.is::<Missing>() => Ok((url, String::new())),
            page => page.with_context(|| format!("cannot read the index `{}`", self.name)),
        }
    }

    pub fn links(&self, fetcher: &Fetcher<'_>, project: &str) -> Result<Vec<Link>> {
        let (base, page) = self.page(fetcher, project)?;
        let link = |rest: &str| {
            let quote = rest.chars().next().filter(|c| "\"'".contains(*c))?;
            let url = base
                .join(&rest[1..].split(quote).next()?.replace("&amp;", "&").replace("&#43;", "+"))
                .ok()?;
            Some(Link { file: file_name(url.path()), url })
        };
        Ok(page.split("href=").skip(1).filter_map(link).collect())
    }

    /// `path` is `PROJECT/FILE`.
    pub fn address_of(&self, fetcher: &Fetcher<'_>, path: &str) -> Result<Url> {
        let (project, file) = path.split_once('/').unwrap_or_default();
        let link = self.links(fetcher, project)?.into_iter().find(|link| link.file == file);
        link.map(|link| link.url).with_context(|| {
            Diagnostic::failure(format!("`{}` no longer has it", self.name))
                .hint("`imgbuild lock --update` chooses packages that are there today")
        })
    }
}

impl Link {
    /// Its version, if it is an sdist of `project`.
    pub fn sdist_version(&self, project: &str) -> Option<&str> {
        let stem = SDIST_ENDINGS.iter().find_map(|ending| self.file.strip_suffix(ending))?;
        let (name, version) = stem.rsplit_once('-')?;
        (Ecosystem::Pypi.package_in(name) == project).then_some(version)
    }
}

/// The last part of an address's path, decoded.
pub fn file_name(path: &str) -> String {
    let last =
        path.split(['#', '?']).next().and_then(|it| it.rsplit('/').next()).unwrap_or_default();
    percent_encoding::percent_decode_str(last).decode_utf8_lossy().replace('/', "_")
}

/// A page on disk, or else a listing of the folder.
fn local_page(path: &std::path::Path) -> Result<(Url, String)> {
    let address = |path: &std::path::Path| {
        Url::from_file_path(path).map_err(|()| anyhow!("`{}` is not absolute", path.display()))
    };
    let page = if path.is_file() { path.to_owned() } else { path.join("index.html") };
    if let Some(bytes) = host::read_if_present(&page)? {
        return Ok((address(&page)?, String::from_utf8_lossy(&bytes).into()));
    }
    let link = |name| Ok(format!("<a href=\"{}\"></a>\n", address(&path.join(name))?));
    Ok((address(&page)?, host::list(path)?.into_iter().map(link).collect::<Result<_>>()?))
}
