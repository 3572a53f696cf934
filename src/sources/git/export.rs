//! Exports a commit, with its submodules, as a tar that is the same for everyone.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use bstr::{BString, ByteSlice};
use tar::{Builder, EntryType, Header};
use url::Url;

use super::bare_repo::BareRepo;
use super::history::{GitFolder, History};
use super::{Commits, history, is_local, relative_to};
use crate::base::digest::Digest;
use crate::base::event::Event;
use crate::base::image_path::join;
use crate::format::tree::EPOCH;
use crate::net::fetch::{Fetcher, http};
use crate::sources::missing_content::MissingContent;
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
    let mut export = Export::new(fetcher, has_submodules, history, out)?;
    export.write(address, rev)?;
    Ok(export.commits)
}

/// Writes the tree of a locked commit to `out`, as the tar that has the `locked` digest.
pub fn export_locked(
    fetcher: &Fetcher<'_>,
    address: &str,
    (commit, locked): (&str, Digest),
    has_submodules: bool,
    history: &History,
    mut out: &File,
) -> Result<()> {
    let mut export = Export::new(fetcher, has_submodules, history, out)?;
    export.write(address, commit)?;
    if !export.has_untidy_links {
        return Ok(());
    }
    out.rewind()?;
    if Digest::from_reader(out)?.0 == locked {
        return Ok(());
    }
    // A lock of imgbuild 0.1 has the digest of a tar in which `a//b/./c` became `a/b/c`.
    out.set_len(0)?;
    out.rewind()?;
    let mut export = Export::new(fetcher, has_submodules, history, out)?;
    export.tidies_links = true;
    export.write(address, commit)
}

struct Export<'a> {
    fetcher: &'a Fetcher<'a>,
    scratch: Scratch,
    has_submodules: bool,
    history: &'a History,
    tidies_links: bool,
    tar: Builder<BufWriter<&'a File>>,
    commits: Commits,
    has_untidy_links: bool,
    missing: MissingContent,
}

impl<'a> Export<'a> {
    fn new(
        fetcher: &'a Fetcher<'a>,
        has_submodules: bool,
        history: &'a History,
        out: &'a File,
    ) -> Result<Self> {
        Ok(Self {
            fetcher,
            scratch: Scratch::open(&fetcher.config.scratch)?,
            has_submodules,
            history,
            tidies_links: false,
            tar: Builder::new(BufWriter::new(out)),
            commits: Commits::default(),
            has_untidy_links: false,
            missing: MissingContent::default(),
        })
    }

    fn write(&mut self, address: &str, rev: &str) -> Result<()> {
        self.commits.superproject = self.add_repository(address, rev, b"", 0)?;
        self.tar.finish()?;
        self.tar.get_mut().flush()?;
        for warning in self.missing.warnings(address) {
            self.fetcher.observer.notify(Event::Warning(&warning));
        }
        Ok(())
    }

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
        if !self.has_submodules || submodules.is_empty() {
            return Ok(commit);
        }
        let addresses = repo.submodule_addresses(&commit)?;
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
        ensure!(cat_file.wait()?.success(), "git cannot read the files of {commit}");
        Ok(submodules)
    }

    fn append(&mut self, path: &[u8], mode: &str, size: u64, mut content: impl Read) -> Result<()> {
        let in_tar = join(TOP_FOLDER, path);
        let in_tar = OsStr::from_bytes(&in_tar);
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
            self.missing.check_link(path, &target);
            self.preserve_link_target(&target)?;
            return Ok(self.tar.append_link(&mut header, in_tar, OsStr::from_bytes(&target))?);
        }
        let kind = if mode == MODE_FOLDER { EntryType::Directory } else { EntryType::Regular };
        header.set_size(size);
        header.set_entry_type(kind);
        let mut start = Vec::new();
        if MissingContent::may_be_pointer(size) {
            content.read_to_end(&mut start)?;
            self.missing.check_file(path, &start);
        }
        Ok(self.tar.append_data(&mut header, in_tar, start.as_slice().chain(content))?)
    }

    /// The tar crate tidies the target in a link's header. If that would change `target`, this writes
    /// it as a long link name, which overrides the header that follows.
    fn preserve_link_target(&mut self, target: &[u8]) -> Result<()> {
        let mut tidied = Header::new_gnu();
        let is_changed = tidied.set_link_name(OsStr::from_bytes(target)).is_ok()
            && tidied.link_name_bytes().as_deref() != Some(target);
        if !is_changed || self.tidies_links {
            return Ok(());
        }
        self.has_untidy_links = true;
        let name = [target, b"\0"].concat();
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::GNULongLink);
        header.set_mode(0o644);
        header.set_size(name.len() as u64);
        Ok(self.tar.append_data(&mut header, "@LongLink", &name[..])?)
    }
}
