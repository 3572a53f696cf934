//! Enough of a repository's history for `git describe`, from which many packages take their version.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Result, ensure};
use bstr::ByteSlice;

use super::Bare;

/// Whether an export has the commits back to the last tag.
#[derive(Clone)]
pub enum History {
    None,
    /// Back to the tag that git finds now.
    ToNearestTag,
    /// Back to the tag that was locked, or else to the first commit. A later tag then changes nothing.
    Locked(Option<String>),
}

/// The files of `.git` that a package's build makes a clone of, by their paths there.
pub type Files = Vec<(String, Vec<u8>)>;

impl Bare {
    fn words(&self, arguments: &[&str]) -> Result<Vec<String>> {
        Ok(self.run(arguments)?.to_str_lossy().split_whitespace().map(String::from).collect())
    }

    /// Returns the tag too.
    pub(super) fn history(
        &self,
        commit: &str,
        wanted: &History,
    ) -> Result<(Option<String>, Files)> {
        let is_shallow = self.folder.path.join("shallow").exists();
        let mut fetch = vec!["fetch", "--quiet", "--tags", "origin", commit];
        fetch.extend(is_shallow.then_some("--unshallow"));
        // A server that hands out no commit by its id has it on a branch.
        if self.run(&fetch).is_err() {
            fetch[4] = "+refs/heads/*:refs/heads/*";
            self.run(&fetch)?;
        }
        let tag = match wanted {
            History::Locked(tag) => tag.clone(),
            _ => self
                .words(&["describe", "--tags", "--abbrev=0", "--match=*[0-9]*", commit])
                .ok()
                .and_then(|mut words| words.pop()),
        };

        let mut files = vec![("refs/heads/main".to_owned(), format!("{commit}\n").into_bytes())];
        let mut objects = self.words(&["ls-tree", "-r", "-d", commit])?;
        objects = objects
            .windows(2)
            .filter(|pair| pair[0] == "tree")
            .map(|pair| pair[1].clone())
            .collect();
        objects.extend(self.words(&["rev-parse", &format!("{commit}^{{tree}}")])?);
        match &tag {
            None => objects.extend(self.words(&["rev-list", commit])?),
            Some(tag) => {
                let name = format!("refs/tags/{tag}");
                let target = self.words(&["rev-parse", &name])?.concat();
                let mut ends = self.words(&["rev-parse", &format!("{name}^{{commit}}")])?;
                for word in self.words(&["rev-list", "--boundary", commit, "--not", &name])? {
                    match word.strip_prefix('-') {
                        Some(end) => ends.push(end.into()),
                        None => objects.push(word),
                    }
                }
                // Branches that were merged since may start before the tag, and it must be seen to reach them.
                let first = ends[0].clone();
                for end in ends.iter().filter(|end| **end != first) {
                    objects.extend(self.words(&[
                        "rev-list",
                        "--ancestry-path",
                        &format!("{end}..{first}"),
                    ])?);
                }
                objects.extend(ends.iter().cloned().chain([target.clone()]));
                files.push((name, format!("{target}\n").into_bytes()));
            }
        }
        files.push(("imgbuild-history".into(), self.contents(&objects.into_iter().collect())?));
        Ok((tag, files))
    }

    /// As `git cat-file --batch` prints them.
    fn contents(&self, objects: &BTreeSet<String>) -> Result<Vec<u8>> {
        let list = self.folder.path.join("imgbuild-objects");
        let mut file = fs_err::File::create(&list)?;
        objects.iter().try_for_each(|id| writeln!(file, "{id}"))?;
        let output =
            self.git(&["cat-file", "--batch"]).stdin(std::fs::File::open(list)?).output()?;
        ensure!(
            output.status.success(),
            "git cannot read its objects: {}",
            output.stderr.as_bstr()
        );
        Ok(output.stdout)
    }
}
