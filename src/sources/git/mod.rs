//! Git sources: exports a commit as a tar that is the same for everyone.
//!
//! The tar is made of the raw objects. No checkout is involved, and so no filter, hook or setting.

mod bare_repo;
mod export;
mod history;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

pub use export::{export, export_locked};
pub use history::History;

use crate::recipe::spec::Text;
use crate::storage::scratch::confined_path;

/// The commits that an export was made of.
#[derive(Default)]
pub struct Commits {
    pub superproject: String,
    /// The tag that the exported history goes back to.
    pub tag: Option<String>,
    /// The commit of each submodule, by its path.
    pub submodules: BTreeMap<String, String>,
}

/// Returns a remote's address as it is, or the absolute path of a local repository. A relative path
/// starts at the file that contains `written`.
pub fn address(repository: &str, written: &Text) -> Result<String> {
    if has_scheme_or_host(repository) {
        return Ok(repository.into());
    }
    let path = std::path::absolute(written.locate(repository).path())?;
    Ok(confined_path(Path::new("/"), &path).display().to_string())
}

/// Whether `repository` means another folder in each file that has it.
pub fn is_relative(repository: &str) -> bool {
    !has_scheme_or_host(repository) && Path::new(repository).is_relative()
}

fn is_local(address: &str) -> bool {
    address.starts_with("file:") || !has_scheme_or_host(address)
}

fn has_scheme_or_host(address: &str) -> bool {
    address.split('/').next().is_some_and(|first| first.contains(':'))
}

/// Resolves a submodule's address, which may be relative to its superproject's.
fn relative_to(superproject: &str, mut address: &str) -> String {
    if !address.starts_with("./") && !address.starts_with("../") {
        return address.into();
    }
    let mut base = superproject.trim_end_matches('/');
    while let Some((dots @ ("." | ".."), rest)) = address.split_once('/') {
        if dots == ".." {
            base = base.rfind(['/', ':']).map_or(base, |at| base[..=at].trim_end_matches('/'));
        }
        address = rest;
    }
    format!("{base}{}{address}", if base.ends_with(':') { "" } else { "/" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_relative_submodule_url_is_resolved_against_the_superproject() {
        for (superproject, written, expected) in [
            ("https://example.com/a/b.git/", "../../c/d", "https://example.com/c/d"),
            ("git@example.com:b.git", "../d.git", "git@example.com:d.git"),
            ("/srv/b", "./inner", "/srv/b/inner"),
            ("/srv/b", "ssh://example.com/d", "ssh://example.com/d"),
        ] {
            assert_eq!(super::relative_to(superproject, written), expected);
        }
    }
}
