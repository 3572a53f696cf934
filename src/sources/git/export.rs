//! Exports a commit, with its submodules, as a tar that is the same for everyone.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use bstr::{BString, ByteSlice};
use tar::{Builder, EntryType, Header};
use url::Url;

use super::bare_repo::BareRepo;
use super::history::{GitFolder, History};
use super::{Commits, history, is_local, relative_to};
use crate::base::image_path::join;
use crate::format::tree::EPOCH;
use crate::net::fetch::{Fetcher, http};
use crate::storage::scratch::Scratch;

const TOP_FOLDER: &[u8] = b"source";

/// Only submodules that contain each other get this deep.
const MAX_DEPTH: usize = 16;

// The modes that `git ls-tree` prints.
const MODE_FOLDER: &str = "040000";

const MODE_FILE: &str = "100644";

const MODE_EXECUTABLE: &str = "100755";

const MODE_SYMLINK: &str = "120000";

const MODE_SUBMODULE: &str = "160000";

/// Writes the tree of `rev` to `out`.
pub fn export(
    fetcher: &Fetcher<'_>,
    address: &str,
    rev: &str,
    has_submodules: bool,
    history: &History,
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
    export.commits.superproject = export.add_repository(address, rev, b"", 0)?;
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
    /// Adds the tree of `rev` and its submodules inside `folder`, and returns the commit's id.
    fn add_repository(
        &mut self,
        address: &str,
        rev: &str,
        folder: &[u8],
        depth: usize,
    ) -> Result<String> {
        ensure!(depth < MAX_DEPTH, "its submodules hold each other");
        let remote = Url::parse(address)
            .map_or(address.into(), |url| self.fetcher.mirrors.rewrite_url(&url).to_string());
        ensure!(!self.fetcher.is_offline() || is_local(&remote), http::offline_error());
        let repo = BareRepo { folder: self.scratch.work_folder()?, remote };
        let commit = repo.fetch(rev)?;

        if depth == 0 && !matches!(self.history, History::None) {
            let GitFolder { tag, files } = history::read(&repo, &commit, self.history)?;
            self.commits.tag = tag;
            for (path, content) in files {
                let path = format!(".git/{path}");
                self.append(path.as_bytes(), MODE_FILE, content.len() as u64, &content[..])?;
            }
        }

        let submodules = self.add_tree(&repo, &commit, folder)?;
        if !self.has_submodules {
            return Ok(commit);
        }
        let addresses = repo.submodule_addresses(&commit);
        for (path, id) in submodules {
            // As in a clone, a submodule stays an empty folder if `.gitmodules` does not list it,
            // or marks it `update = none`.
            let Some(written) = addresses.get(&path) else { continue };
            let path = join(folder, &path);
            let submodule = relative_to(address, written);
            ensure!(
                is_local(address) || !is_local(&submodule),
                "its submodule `{path}` names a folder of this machine"
            );
            let commit = self
                .add_repository(&submodule, &id, &path, depth + 1)
                .with_context(|| format!("in the submodule `{path}`"))?;
            self.commits.submodules.insert(path.to_string(), commit);
        }
        Ok(commit)
    }

    /// Adds the files of `commit` inside `folder`. Returns the path and the commit of each
    /// submodule.
    fn add_tree(
        &mut self,
        repo: &BareRepo,
        commit: &str,
        folder: &[u8],
    ) -> Result<Vec<(BString, String)>> {
        let mut cat_file = repo
            .git(&["cat-file", "--batch"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run git")?;
        let mut ids = cat_file.stdin.take().context("git has no pipes")?;
        let mut objects = BufReader::new(cat_file.stdout.take().context("git has no pipes")?);
        let mut submodules = Vec::new();
        let listing = repo.run(&["ls-tree", "-r", "-z", commit])?;
        for line in listing.split_str("\0").filter(|line| !line.is_empty()) {
            let (fields, path) =
                line.split_once_str("\t").context("cannot understand git's listing")?;
            let [mode, _, id] = fields.to_str()?.split(' ').collect::<Vec<_>>()[..] else {
                bail!("`{}`", fields.as_bstr())
            };
            if mode == MODE_SUBMODULE {
                self.append(&join(folder, path), MODE_FOLDER, 0, io::empty())?;
                submodules.push((BString::from(path), id.to_owned()));
                continue;
            }
            // git answers with the line `ID TYPE SIZE`, the content, and a newline.
            writeln!(ids, "{id}")?;
            let mut header = String::new();
            objects.read_line(&mut header)?;
            let size = header.trim_end().rsplit(' ').next().unwrap_or_default().parse()?;
            self.append(&join(folder, path), mode, size, objects.by_ref().take(size))?;
            objects.read_line(&mut header)?;
        }
        drop(ids);
        cat_file.wait()?;
        Ok(submodules)
    }

    fn append(&mut self, path: &[u8], mode: &str, size: u64, mut content: impl Read) -> Result<()> {
        let path = join(TOP_FOLDER, path);
        let path = OsStr::from_bytes(&path);
        let mut header = Header::new_gnu();
        header.set_mode(if matches!(mode, MODE_EXECUTABLE | MODE_FOLDER) { 0o755 } else { 0o644 });
        header.set_mtime(EPOCH.into());
        header.set_uid(0);
        header.set_gid(0);
        if mode == MODE_SYMLINK {
            let mut target = Vec::new();
            content.read_to_end(&mut target)?;
            header.set_size(0);
            header.set_entry_type(EntryType::Symlink);
            return Ok(self.tar.append_link(&mut header, path, OsStr::from_bytes(&target))?);
        }
        let kind = if mode == MODE_FOLDER { EntryType::Directory } else { EntryType::Regular };
        header.set_size(size);
        header.set_entry_type(kind);
        Ok(self.tar.append_data(&mut header, path, content)?)
    }
}
