//! Git's ignore rules, as they apply to the folder of a source.
//!
//! The walker of the `ignore` crate would not do. It stops reading a file of rules at the first byte
//! that is not UTF-8, takes the rules above a folder either all or not at all, and does not tell
//! whose rule left a file out.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Result;
use bstr::ByteSlice;
use ignore::gitignore::{Gitignore, GitignoreBuilder, gitconfig_excludes_path};

use super::selection::git_output;
use crate::system::host;

/// Only a rule for all that a folder holds matches this name.
const ANY_NAME: &str = "\u{1}";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// A `.gitignore`, which every copy of the project has.
    Project,
    /// The user's global rules, or `.git/info/exclude`.
    User,
}

/// Later rules win over earlier ones.
#[derive(Clone, Default)]
pub struct IgnoreRules {
    rules: Vec<(Owner, Rc<Gitignore>)>,
    is_in_checkout: bool,
}

impl IgnoreRules {
    /// Returns the rules that reach `folder` from above: from the top of its checkout, or else from
    /// the top of `project`.
    pub fn above(folder: &Path, project: Option<&Path>) -> Result<Self> {
        let checkout = folder.ancestors().find(|ancestor| ancestor.join(".git").exists());
        let top = checkout.or(project.filter(|top| folder.starts_with(top))).unwrap_or(folder);
        let parents: Vec<_> =
            folder.ancestors().skip(1).take_while(|parent| parent.starts_with(top)).collect();
        let read = |spared: Option<&Path>| {
            let mut rules = Self { rules: Vec::new(), is_in_checkout: checkout.is_some() };
            for parent in parents.iter().rev() {
                rules.add_folder(parent, spared)?;
            }
            anyhow::Ok(rules)
        };
        let rules = read(None)?;
        // The recipe names this folder, so a rule against all of it does not count. The others do.
        if rules.ignore_all_of(folder, top)? { read(Some(folder)) } else { Ok(rules) }
    }

    /// Returns these rules and those that `folder` adds.
    pub fn inside(&self, folder: &Path) -> Result<Self> {
        let mut rules = self.clone();
        rules.add_folder(folder, None)?;
        Ok(rules)
    }

    /// Says whose rule ignores `path`, if one does. The folders above `path` are not judged.
    pub fn ignored_by(&self, path: &Path, is_folder: bool) -> Option<Owner> {
        self.rules.iter().rev().find_map(|(owner, rules)| {
            let found = rules.matched(path, is_folder);
            (!found.is_none()).then(|| found.is_ignore().then_some(*owner))
        })?
    }

    fn ignore_all_of(&self, folder: &Path, top: &Path) -> Result<bool> {
        for path in folder.ancestors().take_while(|path| *path != top) {
            let mut outer = self.clone();
            outer.rules.retain(|(_, rules)| !rules.path().starts_with(path));
            if outer.ignored_by(path, true).is_some() {
                return Ok(true);
            }
        }
        if self.ignored_by(&folder.join(ANY_NAME), false).is_none() {
            return Ok(false);
        }
        // `data/*` often has an exception that only keeps the folder in git.
        Ok(host::list(folder)?.iter().all(|name| {
            let (text, path) = (name.to_string_lossy(), folder.join(name));
            text.starts_with('.')
                || text.starts_with("README")
                || self.ignored_by(&path, path.is_dir()).is_some()
        }))
    }

    fn add_folder(&mut self, folder: &Path, spared: Option<&Path>) -> Result<()> {
        let mut files = Vec::new();
        // The rules of a checkout stop at another one, such as a submodule.
        if self.is_in_checkout && folder.join(".git").exists() {
            self.rules.clear();
            let personal = [gitconfig_excludes_path(), exclude_file(folder)];
            files.extend(personal.into_iter().flatten().map(|file| (Owner::User, file)));
        }
        files.push((Owner::Project, folder.join(".gitignore")));
        for (owner, file) in files.into_iter().filter(|(_, file)| file.is_file()) {
            self.rules.push((owner, read_rules(&file, folder, spared)?.into()));
        }
        Ok(())
    }
}

fn exclude_file(checkout: &Path) -> Option<PathBuf> {
    if checkout.join(".git").is_dir() {
        return Some(checkout.join(".git/info/exclude"));
    }
    let path = git_output(checkout, &["rev-parse", "--git-path", "info/exclude"])?;
    Some(checkout.join(path.trim_end().to_path().ok()?))
}

/// Reads the rules for `folder`, without those that ignore all that is in `spared`.
fn read_rules(file: &Path, folder: &Path, spared: Option<&Path>) -> Result<Gitignore> {
    let bytes = fs_err::read(file)?;
    // `decode` honours the UTF-16 mark that PowerShell writes.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut rules = GitignoreBuilder::new(folder);
    for line in text.lines() {
        // As in git, a malformed pattern matches nothing.
        if let Some(spared) = spared {
            let mut rule = GitignoreBuilder::new(folder);
            rule.add_line(None, line).ok();
            let rule = rule.build()?;
            let any = spared.join(ANY_NAME);
            if rule.matched(&any, true).is_ignore() {
                continue;
            }
        }
        rules.add_line(None, line).ok();
    }
    Ok(rules.build()?)
}
