//! Runs git in a temporary bare repository, isolated from the user's settings.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use bstr::{BString, ByteSlice};

use crate::base::diagnostic::{Diagnostic, nearest};
use crate::net::stall;
use crate::storage::scratch::WorkFolder;
use crate::system::host;

/// A refspec that fetches every branch.
pub const ALL_BRANCHES: &str = "+refs/heads/*:refs/heads/*";
/// The file in the repository that takes the place of the user's global settings.
const GLOBAL_CONFIG: &str = "settings";

/// A bare repository that lives for one export.
pub struct BareRepo {
    pub folder: WorkFolder,
    pub remote: String,
}

impl BareRepo {
    pub fn git(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("git");
        let is_setting = |name: &[u8]| name.starts_with(b"GIT_") && !name.starts_with(b"GIT_SS");
        for (name, _) in host::variables().filter(|(name, _)| is_setting(name.as_bytes())) {
            command.env_remove(name);
        }
        // The address goes through the environment, where other users cannot read a mirror's
        // password.
        command.env("GIT_DIR", &self.folder.path).envs([
            ("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh"),
            ("GIT_CONFIG_COUNT", "1"),
            ("GIT_CONFIG_KEY_0", "remote.origin.url"),
            ("GIT_CONFIG_VALUE_0", &self.remote),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_TERMINAL_PROMPT", "0"),
            ("LC_ALL", "C"),
        ]);
        command.env("GIT_CONFIG_GLOBAL", self.folder.path.join(GLOBAL_CONFIG));
        command.args(arguments).stdin(Stdio::null());
        command
    }

    /// Runs git, and returns what it printed.
    pub fn run(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let mut git = self.git(arguments);
        // By default git waits for ever for a server that stalls.
        let seconds = stall::timeout()?.as_secs().to_string();
        git.env("GIT_HTTP_LOW_SPEED_LIMIT", "1").env("GIT_HTTP_LOW_SPEED_TIME", seconds);
        let output = git.output().with_context(|| {
            Diagnostic::failure("a git source needs git, and this machine has none")
                .hint("install git 2.31 or later, or build from a bundle")
        })?;
        ensure!(
            output.status.success(),
            Diagnostic::failure("git cannot read the repository").quote(&output.stderr.to_str_lossy()).hint(
                "check its address; for a private one use ssh, `~/.netrc` or a `[mirrors]` entry"
            )
        );
        Ok(output.stdout)
    }

    /// Initializes the repository, fetches `rev` into it, and returns the id of that commit.
    pub fn fetch(&self, rev: &str) -> Result<String> {
        // Of the user's settings, only their trust in other people's folders is kept.
        let trusted = Command::new("git")
            .args(["config", "--global", "--get-all", "safe.directory"])
            .output();
        let trusted = trusted.map(|output| output.stdout).unwrap_or_default();
        for folder in trusted.to_str_lossy().lines() {
            self.run(&["config", "--global", "--add", "safe.directory", folder])?;
        }
        self.run(&["init", "--quiet", "--bare", "--template="])?;
        if self.run(&["fetch", "--quiet", "--depth=1", "--no-tags", "origin", rev]).is_ok() {
            return self.commit_id("FETCH_HEAD");
        }
        let listing = self.run(&["ls-remote", "--refs", "--heads", "--tags", "origin"])?;
        let names = listing.split_str("\n").filter_map(|line| line.splitn_str(3, "/").nth(2));
        let names: Vec<_> = names.map(|name| name.to_str_lossy().into_owned()).collect();
        // Not every server supports shallow clones or fetching by id, and none accepts a short id.
        if names.iter().any(|name| name == rev) || rev.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            self.run(&["fetch", "--quiet", "--tags", "origin", ALL_BRANCHES])?;
            if let Ok(commit) = self.commit_id(rev) {
                return Ok(commit);
            }
        }
        let error = Diagnostic::bad_input(format!("the repository has no revision `{rev}`"));
        bail!(match nearest(rev, &names).or(names.last().map(String::as_str)) {
            Some(name) => error.hint(format!(
                "write a tag, a branch or a pushed commit, such as `rev = \"{name}\"`"
            )),
            None => error.hint("it has no branch and no tag; push a commit to it"),
        })
    }

    fn commit_id(&self, rev: &str) -> Result<String> {
        let commit = format!("{rev}^{{commit}}");
        let id = self.run(&["rev-parse", "--verify", "--end-of-options", &commit])?;
        Ok(id.trim().to_str()?.to_owned())
    }

    /// Returns each submodule's address by its path, leaving out those marked `update = none`.
    pub fn submodule_addresses(&self, commit: &str) -> Result<BTreeMap<BString, String>> {
        if self.run(&["ls-tree", commit, ".gitmodules"])?.is_empty() {
            return Ok(BTreeMap::new());
        }
        let blob = format!("{commit}:.gitmodules");
        let listing = self
            .run(&["config", "--null", "--list", "--blob", &blob])
            .context("its `.gitmodules` cannot be read")?;
        let settings: BTreeMap<_, _> =
            listing.split_str("\0").filter_map(|setting| setting.split_once_str("\n")).collect();
        let mut addresses = BTreeMap::new();
        for (key, path) in &settings {
            let Some(section) = key.strip_suffix(b".path") else { continue };
            let setting = |name: &[u8]| settings.get(&[section, name].concat()[..]);
            if let Some(address) = setting(b".url")
                && setting(b".update").is_none_or(|update| *update != b"none")
            {
                addresses.insert(BString::from(*path), address.to_str_lossy().into());
            }
        }
        Ok(addresses)
    }
}
