//! Git sources. The git program finds commits, and a commit becomes a tar that is the same for everyone.
//!
//! The tar is made of the raw objects. No checkout is involved, and so no filter, hook or setting.

mod history;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use bstr::{BString, ByteSlice};
use tar::{Builder, EntryType, Header};
use url::Url;

pub use history::History;

use crate::base::diagnostic::{Diagnostic, nearest};
use crate::base::image_path::join;
use crate::format::tree::EPOCH;
use crate::net::fetch::{Fetcher, http};
use crate::recipe::spec::Text;
use crate::storage::scratch::below;
use crate::storage::scratch::{Scratch, Work};
use crate::system::host;

const TOP_FOLDER: &[u8] = b"source";
const SETTINGS: &str = "settings";
/// Submodules that hold each other get this deep.
const MAX_DEPTH: usize = 16;

#[derive(Default)]
pub struct Commits {
    pub top: String,
    /// The tag that its history goes back to.
    pub tag: Option<String>,
    pub submodules: BTreeMap<String, String>,
}

/// A remote's address as it is, or a local repository's absolute path. `written` is where it stands.
pub fn address(repository: &str, written: &Text) -> Result<String> {
    if has_scheme_or_host(repository) {
        return Ok(repository.into());
    }
    let path = std::path::absolute(written.locate(repository).path())?;
    Ok(below(Path::new("/"), &path).display().to_string())
}

/// Writes the tree of `rev` to `out`.
pub fn export(
    fetcher: &Fetcher<'_>,
    address: &str,
    rev: &str,
    (has_submodules, history): (bool, &History),
    out: &File,
) -> Result<Commits> {
    let scratch = Scratch::open(&fetcher.config.scratch)?;
    let mut export = Export {
        fetcher,
        scratch,
        has_submodules,
        history,
        tar: Builder::new(BufWriter::new(out)),
        commits: Commits::default(),
    };
    export.commits.top = export.add(address, rev, b"", 0)?;
    export.tar.into_inner()?.flush()?;
    Ok(export.commits)
}

struct Export<'a> {
    fetcher: &'a Fetcher<'a>,
    scratch: Scratch,
    has_submodules: bool,
    history: &'a History,
    tar: Builder<BufWriter<&'a File>>,
    commits: Commits,
}

impl Export<'_> {
    /// Returns the commit.
    fn add(&mut self, address: &str, rev: &str, folder: &[u8], depth: usize) -> Result<String> {
        ensure!(depth < MAX_DEPTH, "its submodules hold each other");
        let remote = Url::parse(address)
            .map_or(address.into(), |url| self.fetcher.mirrors.redirect(&url).to_string());
        ensure!(!self.fetcher.is_offline() || is_local(&remote), http::offline_error());
        let clone = Bare { folder: self.scratch.work()?, remote };
        let commit = clone.fetch(rev)?;

        if depth == 0 && !matches!(self.history, History::None) {
            let (tag, files) = clone.history(&commit, self.history)?;
            self.commits.tag = tag;
            for (path, content) in files {
                self.append(
                    format!(".git/{path}").as_bytes(),
                    "100644",
                    content.len() as u64,
                    &content[..],
                )?;
            }
        }

        let objects = clone
            .git(&["cat-file", "--batch"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut objects = objects.context("cannot run git")?;
        let (mut asks, answers) =
            objects.stdin.take().zip(objects.stdout.take()).context("git has no pipes")?;
        let mut answers = BufReader::new(answers);
        let mut submodules = Vec::new();
        for line in clone
            .run(&["ls-tree", "-r", "-z", &commit])?
            .split_str("\0")
            .filter(|it| !it.is_empty())
        {
            let (about, path) =
                line.split_once_str("\t").context("cannot understand git's listing")?;
            let [mode, _, id] = about.to_str()?.split(' ').collect::<Vec<_>>()[..] else {
                bail!("`{}`", about.as_bstr())
            };
            if mode == "160000" {
                self.append(&join(folder, path), "040000", 0, io::empty())?;
                submodules.push((BString::from(path), id.to_owned()));
                continue;
            }
            writeln!(asks, "{id}")?;
            let mut heading = String::new();
            answers.read_line(&mut heading)?;
            let size = heading.trim_end().rsplit(' ').next().unwrap_or_default().parse()?;
            self.append(&join(folder, path), mode, size, answers.by_ref().take(size))?;
            answers.read_line(&mut heading)?;
        }
        drop(asks);
        objects.wait()?;

        let addresses = clone.submodules(&commit);
        submodules.retain(|_| self.has_submodules);
        for (path, id) in submodules {
            // A link that `.gitmodules` does not list, or marks `update = none`, stays an empty folder, as in a clone.
            let Some(written) = addresses.get(&path) else { continue };
            let path = join(folder, &path);
            let inner = relative_to(address, written);
            ensure!(
                is_local(address) || !is_local(&inner),
                "its submodule `{path}` names a folder of this machine"
            );
            let commit = self
                .add(&inner, &id, &path, depth + 1)
                .with_context(|| format!("in the submodule `{path}`"))?;
            self.commits.submodules.insert(path.to_string(), commit);
        }
        Ok(commit)
    }

    fn append(&mut self, path: &[u8], mode: &str, size: u64, mut content: impl Read) -> Result<()> {
        let path = join(TOP_FOLDER, path);
        let mut header = Header::new_gnu();
        let path = OsStr::from_bytes(&path);
        header.set_mode(if matches!(mode, "100755" | "040000") { 0o755 } else { 0o644 });
        header.set_mtime(EPOCH.into());
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(if mode == "120000" { 0 } else { size });
        if mode == "120000" {
            let mut target = Vec::new();
            content.read_to_end(&mut target)?;
            header.set_entry_type(EntryType::Symlink);
            return Ok(self.tar.append_link(&mut header, path, OsStr::from_bytes(&target))?);
        }
        header.set_entry_type(if mode == "040000" {
            EntryType::Directory
        } else {
            EntryType::Regular
        });
        Ok(self.tar.append_data(&mut header, path, content)?)
    }
}

fn is_local(address: &str) -> bool {
    address.starts_with("file:") || !has_scheme_or_host(address)
}

fn has_scheme_or_host(address: &str) -> bool {
    address.split('/').next().is_some_and(|first| first.contains(':'))
}

/// A submodule's address may count from its superproject's.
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

/// A bare repository that lives for one export.
struct Bare {
    folder: Work,
    remote: String,
}

impl Bare {
    fn git(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("git");
        let is_setting = |name: &[u8]| name.starts_with(b"GIT_") && !name.starts_with(b"GIT_SS");
        for (name, _) in host::variables().filter(|(name, _)| is_setting(name.as_bytes())) {
            command.env_remove(name);
        }
        // The address goes through the environment, where other users cannot read a mirror's password.
        command.env("GIT_DIR", &self.folder.path).envs([
            ("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh"),
            ("GIT_CONFIG_COUNT", "1"),
            ("GIT_CONFIG_KEY_0", "remote.origin.url"),
            ("GIT_CONFIG_VALUE_0", &self.remote),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_TERMINAL_PROMPT", "0"),
            ("LC_ALL", "C"),
        ]);
        command.env("GIT_CONFIG_GLOBAL", self.folder.path.join(SETTINGS));
        command.args(arguments).stdin(Stdio::null());
        command
    }

    fn run(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let output = self.git(arguments).output().with_context(|| {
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

    fn fetch(&self, rev: &str) -> Result<String> {
        let commit = |name: &str| {
            let found = self.run(&[
                "rev-parse",
                "--verify",
                "--end-of-options",
                &format!("{name}^{{commit}}"),
            ])?;
            anyhow::Ok(found.trim().to_str()?.to_owned())
        };
        // Of the user's settings, only their trust in other people's folders is kept.
        let trusted = Command::new("git")
            .args(["config", "--global", "--get-all", "safe.directory"])
            .output();
        for folder in trusted.map(|it| it.stdout).unwrap_or_default().to_str_lossy().lines() {
            self.run(&["config", "--global", "--add", "safe.directory", folder])?;
        }
        self.run(&["init", "--quiet", "--bare", "--template="])?;
        if self.run(&["fetch", "--quiet", "--depth=1", "--no-tags", "origin", rev]).is_ok() {
            return commit("FETCH_HEAD");
        }
        let listing = self.run(&["ls-remote", "--refs", "--heads", "--tags", "origin"])?;
        let names = listing.split_str("\n").filter_map(|line| line.splitn_str(3, "/").nth(2));
        let names: Vec<_> = names.map(|name| name.to_str_lossy().into_owned()).collect();
        // A server need not make shallow clones or hand out a commit by its id, and none does by a short one.
        if names.iter().any(|name| name == rev) || rev.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            self.run(&["fetch", "--quiet", "--tags", "origin", "+refs/heads/*:refs/heads/*"])?;
            if let Ok(commit) = commit(rev) {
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

    /// Each submodule's address, by its path.
    fn submodules(&self, commit: &str) -> BTreeMap<BString, String> {
        let listing =
            self.run(&["config", "--null", "--list", "--blob", &format!("{commit}:.gitmodules")]);
        let listing = listing.unwrap_or_default();
        let settings: BTreeMap<_, _> =
            listing.split_str("\0").filter_map(|it| it.split_once_str("\n")).collect();
        let submodule = |(key, path): (&&[u8], &&[u8])| {
            let setting =
                |name: &[u8]| settings.get(&[key.strip_suffix(b".path")?, name].concat()[..]);
            let address =
                setting(b".url").filter(|_| setting(b".update").is_none_or(|it| *it != b"none"))?;
            Some((BString::from(*path), address.to_str_lossy().into()))
        };
        settings.iter().filter_map(submodule).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_submodule_s_address_counts_from_its_superproject_s() {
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
