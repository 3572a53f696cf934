//! Finds the indexes that a solution passed over, so that no public package takes the place of a
//! private one unnoticed.

use std::collections::BTreeSet;
use std::sync::Once;

use anyhow::{Result, bail, ensure};
use url::Url;

use super::index::{Index, Link};
use crate::base::diagnostic::Diagnostic;
use crate::base::event::Event;
use crate::net::fetch::{Fetcher, extra_pypi_indexes};
use crate::recipe::lock::{PYPI, Request, Resolution};

const DECLARE: &str = "declare it under `[repos]` in the spec, without its credentials";

/// Returns the extra indexes in this machine's settings that `request` does not have, and warns of
/// them. They are not used, since the lock would then build on no other machine.
pub fn undeclared(fetcher: &Fetcher<'_>, request: &Request) -> Result<Vec<Index>> {
    static WARNING: Once = Once::new();
    let extra = extra_pypi_indexes()?;
    if extra.is_empty() {
        return Ok(Vec::new());
    }
    let place =
        |url: &Url| (url.origin().ascii_serialization(), url.path().trim_matches('/').into());
    let mut used: Vec<(String, String)> = vec![place(&Index::new(PYPI, None).url(fetcher)?)];
    for (name, repo) in &request.repos {
        let index = Index::new(name, Some(repo));
        used.extend(index.address.iter().chain([&index.url(fetcher)?]).map(place));
    }
    let unused: Vec<_> = extra
        .into_iter()
        .filter(|(_, url)| !used.contains(&place(url)))
        .map(|(setting, url)| Index { name: setting, address: Some(url), is_flat: false })
        .collect();
    let settings: BTreeSet<_> = unused.iter().map(|index| &index.name).collect();
    if !settings.is_empty() {
        WARNING.call_once(|| {
            for setting in settings {
                fetcher.observer.notify(Event::Warning(&format!(
                    "no package is taken from the extra index in `{setting}`; to use it, {DECLARE}"
                )));
            }
        });
    }
    Ok(unused)
}

/// Fails if a private index among `undeclared` has its own package of a name that came from PyPI.
pub fn check_undeclared(
    fetcher: &Fetcher<'_>,
    undeclared: &[Index],
    resolution: &Resolution,
) -> Result<()> {
    for index in undeclared {
        if !index.is_private(fetcher)? {
            continue;
        }
        for package in resolution.packages().filter(|package| package.repo == PYPI) {
            let (setting, name) = (&index.name, &package.name);
            let links = match index.links(fetcher, name) {
                Ok(links) => links,
                // It may be there for other projects, and out of reach from this network.
                Err(error) => {
                    fetcher.observer.notify(Event::Warning(&format!(
                        "cannot tell whether `{name}` and others are private packages: {error:#}"
                    )));
                    break;
                }
            };
            // Many private indexes pass on PyPI's files.
            let is_same = |link: &Link| {
                package.path.ends_with(&format!("/{}", link.file))
                    && link.sha256.as_ref().is_none_or(|hash| *hash == package.digest.hex())
            };
            ensure!(
                links.is_empty() || links.iter().any(is_same),
                Diagnostic::bad_input(format!(
                    "`{name}` would come from PyPI, but the private index in `{setting}` has \
                     another package of that name"
                ))
                .hint(format!("to use that index, {DECLARE}, and put those in `~/.netrc`"))
                .hint(format!("to take the public package, lock without the index in `{setting}`"))
            );
        }
    }
    Ok(())
}

/// Reports a declared index that shows no sign of being one. Many have no page at their root, so
/// that alone is no fault.
pub fn check_declared(fetcher: &Fetcher<'_>, resolution: &Resolution) -> Result<()> {
    let names: BTreeSet<_> = resolution.packages().map(|package| &package.name).collect();
    'indexes: for index in Index::general(&resolution.request.repos) {
        if resolution.packages().any(|package| package.repo == index.name)
            || !index.lacks_root(fetcher)?
        {
            continue;
        }
        for name in names.iter().filter(|_| !index.is_flat) {
            if !index.html_page(fetcher, name)?.text.is_empty() {
                continue 'indexes;
            }
        }
        let problem = format!(
            "the index `{}` has no page at its address, nor one for any of the packages",
            index.name
        );
        if index.is_private(fetcher)? {
            bail!(
                Diagnostic::failure(problem)
                    .hint(
                        "check its address and your login; some servers answer 404 to a wrong one"
                    )
                    .hint("if no package is to come from it, remove it")
            );
        }
        let warning = format!("{problem}; check the address, and whether it needs a login");
        fetcher.observer.notify(Event::Warning(&warning));
    }
    Ok(())
}
