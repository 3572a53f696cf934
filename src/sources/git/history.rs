//! Exports enough of a repository's history for `git describe`, which gives many packages their
//! version.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Result, ensure};
use bstr::ByteSlice;

use super::bare_repo::{ALL_BRANCHES, BareRepo};

/// How much of the history an export has.
#[derive(Clone)]
pub enum History {
    None,
    /// The history goes back to the tag that git finds now.
    ToNearestTag,
    /// The history goes back to the tag that was locked, or else to the first commit. A tag that is
    /// added later then changes nothing.
    Locked(Option<String>),
}

/// The `.git` folder of an export, from which a package's build makes a clone.
pub struct GitFolder {
    /// The tag that the history goes back to.
    pub tag: Option<String>,
    /// The path in `.git` and the content of each file.
    pub files: Vec<(String, Vec<u8>)>,
}

/// Fetches the history of `commit`, and returns the part of it that is `wanted`.
pub fn read(repo: &BareRepo, commit: &str, wanted: &History) -> Result<GitFolder> {
    fetch_history(repo, commit)?;
    let tag = match wanted {
        History::Locked(tag) => tag.clone(),
        _ => words(repo, &["describe", "--tags", "--abbrev=0", "--match=*[0-9]*", commit])
            .unwrap_or_default()
            .pop(),
    };

    let mut files = vec![("refs/heads/main".to_owned(), format!("{commit}\n").into_bytes())];
    let mut objects = trees(repo, commit)?;
    match &tag {
        None => objects.extend(words(repo, &["rev-list", commit])?),
        Some(tag) => {
            let tag_ref = format!("refs/tags/{tag}");
            let tag_object = words(repo, &["rev-parse", &tag_ref])?.concat();
            objects.extend(commits_since(repo, &tag_ref, commit)?);
            files.push((tag_ref, format!("{tag_object}\n").into_bytes()));
            objects.insert(tag_object);
        }
    }
    files.push(("imgbuild-history".into(), cat_objects(repo, &objects)?));
    Ok(GitFolder { tag, files })
}

fn fetch_history(repo: &BareRepo, commit: &str) -> Result<()> {
    let is_shallow = repo.folder.path.join("shallow").exists();
    let fetch = |refspec| {
        let mut arguments = vec!["fetch", "--quiet", "--tags", "origin", refspec];
        if is_shallow {
            arguments.push("--unshallow");
        }
        repo.run(&arguments)
    };
    // A server that refuses to send a commit by its id has it on a branch.
    if fetch(commit).is_err() {
        fetch(ALL_BRANCHES)?;
    }
    Ok(())
}

/// Returns the ids of all the trees of `commit`.
fn trees(repo: &BareRepo, commit: &str) -> Result<BTreeSet<String>> {
    let listing = words(repo, &["ls-tree", "-r", "-d", commit])?;
    let mut trees: BTreeSet<_> =
        listing.windows(2).filter(|pair| pair[0] == "tree").map(|pair| pair[1].clone()).collect();
    trees.extend(words(repo, &["rev-parse", &format!("{commit}^{{tree}}")])?);
    Ok(trees)
}

/// Returns the commits that git needs to count the distance from the tag to `commit`.
fn commits_since(repo: &BareRepo, tag_ref: &str, commit: &str) -> Result<Vec<String>> {
    let tagged = words(repo, &["rev-parse", &format!("{tag_ref}^{{commit}}")])?.concat();
    let mut commits = Vec::new();
    for word in words(repo, &["rev-list", "--boundary", commit, "--not", tag_ref])? {
        let Some(boundary) = word.strip_prefix('-') else {
            commits.push(word);
            continue;
        };
        // A branch that was merged since may start before the tag. git must see the tag reach it.
        if boundary != tagged {
            let range = format!("{boundary}..{tagged}");
            commits.extend(words(repo, &["rev-list", "--ancestry-path", &range])?);
            commits.push(boundary.into());
        }
    }
    commits.push(tagged);
    Ok(commits)
}

/// Returns `objects` as `git cat-file --batch` prints them.
fn cat_objects(repo: &BareRepo, objects: &BTreeSet<String>) -> Result<Vec<u8>> {
    let list = repo.folder.path.join("imgbuild-objects");
    let mut file = fs_err::File::create(&list)?;
    for id in objects {
        writeln!(file, "{id}")?;
    }
    let output = repo.git(&["cat-file", "--batch"]).stdin(std::fs::File::open(list)?).output()?;
    ensure!(output.status.success(), "git cannot read its objects: {}", output.stderr.as_bstr());
    Ok(output.stdout)
}

/// Runs git, and splits what it printed at whitespace.
fn words(repo: &BareRepo, arguments: &[&str]) -> Result<Vec<String>> {
    Ok(repo.run(arguments)?.to_str_lossy().split_whitespace().map(String::from).collect())
}
