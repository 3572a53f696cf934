//! uv cannot tie an indirect dependency to an index. So the pages of all tied packages are copied
//! into a local index, which uv searches first.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::net::fetch::{Fetcher, Page};
use crate::packages::pypi::index::{Index, Link};
use crate::recipe::lock::RepoRequest;

/// Creates `folder` only if some package is tied.
pub fn write(
    fetcher: &Fetcher<'_>,
    repos: &BTreeMap<String, RepoRequest>,
    folder: &Path,
) -> Result<()> {
    for (name, repo) in repos {
        for project in &repo.packages {
            let page = Index::new(name, Some(repo)).html_page(fetcher, project)?;
            ensure!(
                !page.text.is_empty(),
                Diagnostic::bad_input(format!("the index `{name}` has no `{project}`"))
                    .hint("check its address and its `packages`")
            );
            write_page(&folder.join(project), &page)?;
        }
    }
    // uv lets the files of a flat index compete with every index, so a private one ties all it has.
    for index in Index::general(repos) {
        if !index.is_flat || !index.is_private(fetcher)? {
            continue;
        }
        let page = index.html_page(fetcher, "")?;
        let projects: BTreeSet<_> =
            index.links(fetcher, "")?.iter().filter_map(Link::project).collect();
        for folder in projects.iter().map(|project| folder.join(project)) {
            if !folder.exists() {
                write_page(&folder, &page)?;
            }
        }
    }
    Ok(())
}

fn write_page(folder: &Path, Page { base, text, .. }: &Page) -> Result<()> {
    fs_err::create_dir_all(folder)?;
    Ok(fs_err::write(folder.join("index.html"), format!("<base href=\"{base}\">\n{text}"))?)
}
