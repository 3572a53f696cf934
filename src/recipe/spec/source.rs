//! The `[sources]` of a layer: where the files for its script come from.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;

use super::names::plain_name;
use super::packages::Ecosystem;
use super::repo::url;
use super::spanned::{Location, Spanned, Text};
use super::variables::Scope;
use super::{keys, no_secrets};
use crate::base::credentials;
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;

type Result<T> = std::result::Result<T, Diagnostic>;

/// A patch is locked, keyed and bundled as a source of its own, called `SOURCE patch NUMBER`.
const PATCH_SEPARATOR: &str = " patch ";

pub type Source = Spanned<SourceAddress>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceAddress {
    /// A file or a folder. `path` is spelt as in the recipe.
    Path {
        path: String,
        location: Location,
        selection: FileSelection,
    },
    Url {
        url: Url,
        sha256: Option<Digest>,
    },
    /// A git revision. `repository` is spelt as in the recipe.
    Git {
        repository: String,
        rev: Text,
        has_submodules: bool,
        /// Whether the checkout has the commits back to its last tag.
        has_history: bool,
    },
    Sdist {
        name: String,
        version: String,
    },
    /// The upstream tarball of a Debian source package, as `NAME` or `NAME=VERSION`.
    Debian(String),
}

/// Selects the files of a folder that belong to a source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileSelection {
    pub exclude: Vec<String>,
    /// These files are included even if git ignores them, and a skeleton never turns them into
    /// stubs.
    pub include: Vec<String>,
    /// Whether the folder is a copy of an earlier selection, so that git's ignore rules no longer
    /// apply.
    pub is_copy: bool,
    /// The most bytes that the source may have, not counting the files of `include`.
    pub max_size: Option<u64>,
    pub stub_rules: Option<StubRules>,
}

/// The part of a package's folder that its build needs. The other modules become stubs, so that
/// editing one does not cause a rebuild.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StubRules {
    pub reads: BTreeSet<String>,
    pub is_compiled: bool,
}

/// If the source `name` is a patch, returns the name of the source that it patches.
pub fn patch_target(name: &str) -> Option<&str> {
    Some(name.split_once(PATCH_SEPARATOR)?.0)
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
                format!("{name}{PATCH_SEPARATOR}{number:03}"),
                path(&patch, FileSelection::default()),
            );
        }
    }
    Ok(all)
}

fn path(text: &Text, selection: FileSelection) -> Source {
    text.with(SourceAddress::Path {
        path: text.value.clone(),
        location: text.locate(&text.value),
        selection,
    })
}

fn evaluate(name: &Text, keys: &keys::Source, scope: &Scope) -> Result<Source> {
    let has_misplaced_keys = keys.path.is_none()
        && !(keys.exclude.is_empty() && keys.include.is_empty())
        || keys.url.is_none() && keys.sha256.is_some()
        || keys.git.is_none() && (keys.rev.is_some() || keys.submodules.is_some());
    let addresses: Vec<_> = keys.addresses().collect();
    if addresses.len() != 1 || has_misplaced_keys {
        return Err(name
            .error(format!("the source `{name}` needs one of `path`, `url`, `git`, `pypi` and `deb`"))
            .hint("`exclude` and `include` go with `path`, `sha256` with `url`, and `rev` and `submodules` with `git`"));
    }
    let address = scope.expand(addresses[0])?;
    let value = if keys.path.is_some() {
        let exclude = scope.expand_strings(&keys.exclude)?;
        let include = scope.expand_strings(&keys.include)?;
        return Ok(path(&address, FileSelection { exclude, include, ..FileSelection::default() }));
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
            name: Ecosystem::Pypi.package_name(name),
            version: version.trim().into(),
        }
    } else {
        SourceAddress::Debian(address.trim().into())
    };
    Ok(address.with(value))
}

fn git(repository: &Text, keys: &keys::Source, scope: &Scope) -> Result<SourceAddress> {
    if credentials::are_in(repository) {
        return Err(no_secrets::address_error(repository.file()));
    }
    if repository.starts_with("http") && repository.contains("://") {
        // Some services put the name of the user into the address that they offer for cloning.
        let anonymous = Url::parse(repository).ok().and_then(|mut url| {
            url.set_username("").ok()?;
            Some(repository.with(url.into()))
        });
        url(anonymous.as_ref().unwrap_or(repository))?;
    }
    let rev = scope.expand_option(keys.rev.as_ref())?.ok_or_else(|| {
        repository.error("the repository has no `rev`").hint("name a tag, a branch or a commit")
    })?;
    let is_forbidden = |c: char| c.is_whitespace() || ":*^~".contains(c);
    if rev.is_empty() || rev.starts_with(['-', '+']) || rev.contains(is_forbidden) {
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
    /// Reads the repository back from the text that identifies a git source in a lock.
    pub fn git_repository_in(request: &str) -> Option<&str> {
        request.strip_prefix("git:")?.split(' ').next()
    }

    /// The text that identifies this source in a lock, if the source has to be looked up.
    pub fn request(&self) -> Option<String> {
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
