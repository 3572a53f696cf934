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
use walkdir::WalkDir;

use super::ignore_rules::{IgnoreRules, Owner};
use super::own_output::is_own_output;
use super::withheld::{Withheld, holds_credentials, is_litter};
use crate::base::diagnostic::Diagnostic;
use crate::recipe::spec::{FileSelection, Location, Source};
use crate::system::project::{LAYERS, SPECS};
use crate::system::{atomic_file, cachedir_tag, host};

/// A source never has git's history, nor the log of a build, which would change the source.
const ALWAYS_EXCLUDED: [&str; 2] = [".git", "slurm-*.out"];

/// Maps the path in a source of each file and link to its path on disk.
pub type Listing = BTreeMap<BString, PathBuf>;

/// What a walk through a folder finds.
#[derive(Default)]
struct Found {
    listing: Listing,
    /// The files and folders that only the user's own rules ignore.
    ignored_by_user: Listing,
}

pub struct Selector {
    excluded: GlobSet,
    included: GlobSet,
    /// The patterns of `include` that name files, and do not just take all of a folder.
    named: GlobSet,
    is_copy: bool,
    /// The folder of the project whose recipe has the source.
    project: Option<PathBuf>,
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
            project: project_folder(source.file()),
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
        let folder = &fs_err::canonicalize(folder)?;
        if self.is_copy {
            return Ok((self.walk(folder, None)?.listing, withheld));
        }
        let Found { mut listing, ignored_by_user } = self.not_ignored(folder)?;
        for (path, disk_path) in ignored_by_user {
            let is_left_out_anyway = is_litter(&disk_path)
                || Withheld::classify(&disk_path).is_some()
                || holds_credentials(folder, &disk_path);
            if !is_left_out_anyway && !listing.contains_key(&path) && !self.includes(&path) {
                withheld.insert(path, Withheld::PersonalRule);
            }
        }
        listing.retain(|path, disk_path| {
            let file = Path::new(OsStr::from_bytes(path));
            // To include a folder is not to name the credentials in it.
            let found = file
                .ancestors()
                .filter(|path| path.file_name().is_some() && !names(&self.named, path))
                .filter_map(|path| Some((path, Withheld::classify(&folder.join(path))?)))
                .last()
                .or_else(|| {
                    let is_secret =
                        !names(&self.named, file) && holds_credentials(folder, disk_path);
                    is_secret.then_some((file, Withheld::Credentials))
                });
            withheld.extend(found.map(|(path, why)| (path.as_os_str().as_bytes().into(), why)));
            found.is_none()
        });
        Ok((listing, withheld))
    }

    fn not_ignored(&self, folder: &Path) -> Result<Found> {
        let rules = IgnoreRules::above(folder, self.project.as_deref())?;
        let Found { mut listing, ignored_by_user } = self.walk(folder, Some(rules))?;
        if !self.included.is_empty() {
            let all = self.walk(folder, None)?.listing;
            listing.extend(all.into_iter().filter(|(path, _)| self.includes(path)));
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
        Ok(Found { listing, ignored_by_user })
    }

    fn walk(&self, root: &Path, rules: Option<IgnoreRules>) -> Result<Found> {
        let mut found = Found::default();
        let mut folders = vec![(root.to_owned(), rules)];
        while let Some((folder, rules)) = folders.pop() {
            let rules = rules.map(|rules| rules.inside(&folder)).transpose()?;
            for entry in WalkDir::new(&folder).min_depth(1).max_depth(1) {
                let entry = entry?;
                let kind = entry.file_type();
                let disk_path = entry.into_path();
                let path = BString::from(disk_path.strip_prefix(root)?.as_os_str().as_bytes());
                let ignored_by =
                    rules.as_ref().and_then(|rules| rules.ignored_by(&disk_path, kind.is_dir()));
                if ignored_by == Some(Owner::Project)
                    || self.excludes(&path)
                    || kind.is_dir() && disk_path.join(cachedir_tag::NAME).exists()
                    || !kind.is_dir() && !self.is_copy && is_own_output(&disk_path)
                {
                    continue;
                }
                if ignored_by.is_some() {
                    found.ignored_by_user.insert(path, disk_path);
                } else if kind.is_dir() {
                    folders.push((disk_path, rules.clone()));
                } else if kind.is_file() || kind.is_symlink() {
                    found.listing.insert(path, disk_path);
                }
            }
        }
        Ok(found)
    }
}

fn project_folder(recipe: &Location) -> Option<PathBuf> {
    let Location::Disk(_) = recipe else { return None };
    let recipe = recipe.absolute().ok()?;
    let folder = recipe.parent()?;
    let is_recipe_folder = folder.ends_with(SPECS) || folder.ends_with(LAYERS);
    if is_recipe_folder { folder.parent()? } else { folder }.canonicalize().ok()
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
