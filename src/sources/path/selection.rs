//! Selects the files of a folder that belong to a source: those that git does not ignore, plus
//! `include`, minus `exclude`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use bstr::{BString, ByteSlice};
use globset::{Glob, GlobSet, GlobSetBuilder};
use ignore::WalkBuilder;

use super::misencoded_rules::MisencodedRules;
use super::own_output::is_own_output;
use super::withheld::Withheld;
use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::{FileSelection, Source};
use crate::system::{atomic_file, cachedir_tag, host};

/// A source never has git's history, nor the log of a build, which would change the source.
const ALWAYS_EXCLUDED: [&str; 2] = [".git", "slurm-*.out"];

/// Maps the path in a source of each file and link to its path on disk.
pub type Listing = BTreeMap<BString, PathBuf>;

#[derive(Clone)]
pub struct Selector {
    excluded: GlobSet,
    included: GlobSet,
    /// The patterns of `include` that name files, and do not just take all of a folder.
    named: GlobSet,
    is_copy: bool,
}

impl Selector {
    pub fn new(source: &Source, selection: &FileSelection) -> Result<Self> {
        let glob_set = |key: &str, patterns: &mut dyn Iterator<Item = &str>| {
            let mut set = GlobSetBuilder::new();
            for pattern in patterns {
                let glob = Glob::new(pattern.trim_start_matches("./").trim_end_matches('/'));
                set.add(glob.map_err(|error| source.error(format!("bad `{key}`: {error}")))?);
            }
            anyhow::Ok(set.build()?)
        };
        let temporary_files = format!("{}*", atomic_file::TEMP_PREFIX);
        let written = selection.exclude.iter().chain([&temporary_files]).map(String::as_str);
        let include = || selection.include.iter().map(String::as_str);
        let is_name = |pattern: &&str| {
            !matches!(pattern.trim_end_matches('/').rsplit('/').next(), Some("*" | "**"))
        };
        Ok(Self {
            excluded: glob_set("exclude", &mut ALWAYS_EXCLUDED.into_iter().chain(written))?,
            included: glob_set("include", &mut include())?,
            named: glob_set("include", &mut include().filter(is_name))?,
            is_copy: selection.is_copy,
        })
    }

    pub fn excludes(&self, path: &[u8]) -> bool {
        matches(&self.excluded, path)
    }

    pub fn includes(&self, path: &[u8]) -> bool {
        matches(&self.included, path)
    }

    /// Returns the selected files, and the files and folders that are withheld from among them.
    pub fn list(&self, folder: &Path) -> Result<(Listing, BTreeMap<BString, Withheld>)> {
        let mut withheld = BTreeMap::new();
        if self.is_copy {
            return Ok((self.walk(folder, false)?, withheld));
        }
        let mut listing = self.not_ignored(folder)?;
        listing.retain(|path, _| {
            let ancestors = Path::new(OsStr::from_bytes(path)).ancestors();
            // To include a folder is not to name the credentials in it.
            let found = ancestors
                .filter(|path| path.file_name().is_some() && !names(&self.named, path))
                .filter_map(|path| Some((path, Withheld::classify(&folder.join(path))?)))
                .last();
            withheld.extend(found.map(|(path, why)| (path.as_os_str().as_bytes().into(), why)));
            found.is_none()
        });
        Ok((listing, withheld))
    }

    fn not_ignored(&self, folder: &Path) -> Result<Listing> {
        let mut listing = self.walk(folder, true)?;
        if !self.included.is_empty() {
            listing.extend(
                self.walk(folder, false)?.into_iter().filter(|(path, _)| self.includes(path)),
            );
        }
        // An ignore rule does not apply to a file that was committed in spite of it.
        let tracked =
            git_output(folder, &["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]);
        ensure!(
            tracked.is_some() || git_output(folder, &["rev-parse", "--show-toplevel"]).is_none(),
            Diagnostic::failure(format!("git cannot list the files of `{}`", folder.display()))
                .hint("run `git status` there, and repair what it reports")
        );
        for path in tracked.unwrap_or_default().split_str("\0").filter(|path| !self.excludes(path))
        {
            let disk_path = folder.join(OsStr::from_bytes(path));
            if disk_path.symlink_metadata().is_ok_and(|metadata| !metadata.is_dir())
                && !is_own_output(&disk_path)
            {
                listing.insert(path.into(), disk_path);
            }
        }
        Ok(listing)
    }

    fn walk(&self, folder: &Path, uses_gitignore: bool) -> Result<Listing> {
        let root = fs_err::canonicalize(folder)?;
        let mut walk = WalkBuilder::new(&root);
        walk.standard_filters(false);
        let mut misencoded = MisencodedRules::default();
        if uses_gitignore {
            // The ignore rules of parent folders apply only inside a checkout. If they ignore the
            // whole folder they are left out, since the recipe names that folder.
            let is_in_checkout = root.ancestors().any(|ancestor| ancestor.join(".git").exists())
                && git_output(&root, &["check-ignore", "--quiet", "."]).is_none();
            walk.git_ignore(true).require_git(is_in_checkout).parents(is_in_checkout);
            walk.git_exclude(is_in_checkout).git_global(is_in_checkout);
            let inside = root.ancestors().take_while(|folder| !folder.join(".git").exists());
            for parent in inside.filter(|_| is_in_checkout).filter_map(Path::parent) {
                misencoded.add(parent)?;
            }
        }
        let selector = self.clone();
        let top = root.clone();
        walk.filter_entry(move |entry| {
            let disk_path = entry.path();
            let path = disk_path.strip_prefix(&top).unwrap_or(disk_path).as_os_str().as_bytes();
            let is_cache = entry.file_type().is_some_and(|kind| kind.is_dir())
                && disk_path.join(cachedir_tag::NAME).exists();
            !selector.excludes(path) && !is_own_output(disk_path) && !is_cache
        });
        let mut listing = Listing::new();
        for entry in walk.build() {
            let entry = entry?;
            let Some(kind) = entry.file_type() else { continue };
            if kind.is_dir() && uses_gitignore {
                misencoded.add(entry.path())?;
            } else if (kind.is_file() || kind.is_symlink()) && !misencoded.ignore(entry.path()) {
                let path = entry.path().strip_prefix(&root)?.as_os_str().as_bytes().into();
                listing.insert(path, entry.into_path());
            }
        }
        Ok(listing)
    }
}

/// A pattern matches a whole path or the last component, of the file or of a folder above it.
fn matches(patterns: &GlobSet, path: &[u8]) -> bool {
    Path::new(OsStr::from_bytes(path)).ancestors().any(|path| names(patterns, path))
}

fn names(patterns: &GlobSet, path: &Path) -> bool {
    path.file_name().is_some_and(|name| patterns.is_match(path) || patterns.is_match(name))
}

/// Runs git in `folder`, and returns what it printed. Returns `None` if the folder is not in a
/// checkout, if git is not installed, or if git fails.
pub fn git_output(folder: &Path, arguments: &[&str]) -> Option<Vec<u8>> {
    folder.canonicalize().ok()?.ancestors().find(|ancestor| ancestor.join(".git").exists())?;
    let mut git = Command::new("git");
    for (name, _) in host::variables().filter(|(name, _)| name.as_bytes().starts_with(b"GIT_")) {
        git.env_remove(name);
    }
    // A checkout's settings could run a program as the file system monitor. With that turned off,
    // it is safe to read any user's checkout.
    git.args(["-c", "core.fsmonitor=false", "-c", "safe.directory=*"]).args(arguments);
    let output = git.current_dir(folder).stdin(Stdio::null()).output().ok()?;
    output.status.success().then_some(output.stdout)
}
