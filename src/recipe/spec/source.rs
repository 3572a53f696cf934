//! Where a script's files come from.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;

use super::keys;
use super::layer::plain_name;
use super::packages::Ecosystem;
use super::repo::url;
use super::spanned::{Location, Text, Written};
use super::variables::Scope;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;

type Result<T> = std::result::Result<T, Diagnostic>;

/// A patch is locked, keyed and bundled as a source of its own, called `SOURCE patch NUMBER`.
const PATCH_MARK: &str = " patch ";

pub type Source = Written<SourceAddress>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceAddress {
    /// `path` is as it was written.
    Path {
        path: String,
        location: Location,
        selection: Selection,
    },
    Url {
        url: Url,
        sha256: Option<Digest>,
    },
    /// `repository` is as it was written.
    Git {
        repository: String,
        rev: Text,
        has_submodules: bool,
        /// Whether it has the commits back to its last tag.
        has_history: bool,
    },
    Sdist {
        name: String,
        version: String,
    },
    /// The upstream tarball of a Debian source package, as `NAME` or `NAME=VERSION`.
    Debian(String),
}

/// Which of a folder's files a source has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    pub exclude: Vec<String>,
    /// These are in it although git ignores them, and whole in a skeleton.
    pub include: Vec<String>,
    /// Whether the folder holds just what was selected from another, so that git's rules are done with.
    pub is_copy: bool,
    /// How many bytes it may have beside those of `include`.
    pub max_size: Option<u64>,
    pub skeleton: Option<Skeleton>,
}

/// What the build of a package needs of its folder. Its other modules are stubs, so that an edit to one
/// builds nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skeleton {
    pub reads: BTreeSet<String>,
    pub is_compiled: bool,
}

/// The source that the source called `name` is a patch for.
pub fn patched_by(name: &str) -> Option<&str> {
    Some(name.split_once(PATCH_MARK)?.0)
}

pub(super) fn evaluate_all(
    sources: &BTreeMap<Text, keys::Source>,
    scope: &Scope,
) -> Result<BTreeMap<String, Source>> {
    let mut all = BTreeMap::new();
    for (name, keys) in sources {
        all.insert(plain_name(name)?, evaluate(name, keys, scope)?);
        for (number, patch) in (1..).zip(scope.expand_all(&keys.patches)?) {
            all.insert(
                format!("{name}{PATCH_MARK}{number:03}"),
                path(&patch, Selection::default()),
            );
        }
    }
    Ok(all)
}

fn path(text: &Text, selection: Selection) -> Source {
    text.with(SourceAddress::Path {
        path: text.value.clone(),
        location: text.locate(&text.value),
        selection,
    })
}

fn evaluate(name: &Text, keys: &keys::Source, scope: &Scope) -> Result<Source> {
    let has_strays = keys.path.is_none() && !(keys.exclude.is_empty() && keys.include.is_empty())
        || keys.url.is_none() && keys.sha256.is_some()
        || keys.git.is_none() && (keys.rev.is_some() || keys.submodules.is_some());
    let ([address], false) = (&Vec::from_iter(keys.addresses())[..], has_strays) else {
        return Err(name
            .error(format!("the source `{name}` needs one of `path`, `url`, `git`, `pypi` and `deb`"))
            .hint("`exclude` and `include` go with `path`, `sha256` with `url`, and `rev` and `submodules` with `git`"));
    };
    let address = scope.expand(address)?;
    let value = if keys.path.is_some() {
        let exclude = scope.expand_strings(&keys.exclude)?;
        let include = scope.expand_strings(&keys.include)?;
        return Ok(path(&address, Selection { exclude, include, ..Selection::default() }));
    } else if keys.url.is_some() {
        let parse =
            |text: Text| text.trim().parse().map_err(|error| text.error(format!("{error}")));
        let sha256 = scope.expand_option(keys.sha256.as_ref())?.map(parse).transpose()?;
        SourceAddress::Url { url: url(&address)?, sha256 }
    } else if keys.git.is_some() {
        git(&address, keys, scope)?
    } else if keys.pypi.is_some() {
        let (name, version) = address.split_once("==").ok_or_else(|| {
            address.error("an sdist needs its exact version").hint("write `NAME==VERSION`")
        })?;
        SourceAddress::Sdist {
            name: Ecosystem::Pypi.package_in(name),
            version: version.trim().into(),
        }
    } else {
        SourceAddress::Debian(address.trim().into())
    };
    Ok(address.with(value))
}

fn git(repository: &Text, keys: &keys::Source, scope: &Scope) -> Result<SourceAddress> {
    if repository.starts_with("http") && repository.contains("://") {
        url(repository)?;
    }
    let rev = scope.expand_option(keys.rev.as_ref())?.ok_or_else(|| {
        repository.error("the repository has no `rev`").hint("name a tag, a branch or a commit")
    })?;
    let is_odd = |c: char| c.is_whitespace() || ":*^~".contains(c);
    if rev.is_empty() || rev.starts_with(['-', '+']) || rev.contains(is_odd) {
        return Err(rev.error(format!("`{rev}` is not a tag, a branch or a commit")));
    }
    let has_submodules = keys.submodules != Some(false);
    Ok(SourceAddress::Git {
        repository: repository.trim().into(),
        rev,
        has_submodules,
        has_history: false,
    })
}

impl SourceAddress {
    /// The words by which a lock knows a source that has to be looked up.
    pub fn ask(&self) -> Option<String> {
        match self {
            Self::Path { .. } | Self::Url { .. } => None,
            Self::Git { repository, rev, has_submodules, has_history } => Some(format!(
                "git:{repository} {rev}{}{}",
                if *has_submodules { "" } else { " alone" },
                if *has_history { " history" } else { "" }
            )),
            Self::Sdist { name, version } => Some(format!("pypi:{name}=={version}")),
            Self::Debian(package) => Some(format!("deb:{package}")),
        }
    }
}
