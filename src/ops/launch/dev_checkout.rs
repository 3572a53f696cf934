//! `--dev`: a checkout's Python over the compiled and generated files of the image's copy.
//!
//! The two are merged in a tree of links on the node's disk. An edit takes effect with no new tree, and
//! code that looks beside its own `__file__` finds what the build put there.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result};
use bstr::{BString, ByteSlice};

use super::bind::text_of;
use super::{Bind, Container, Runnable};
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::base::image_path::{is_inside, join, split};
use crate::base::shell_quoting::is_identifier;
use crate::format::tree::Node;
use crate::ops::resolve::provenance::NATIVE_SOURCES;
use crate::storage::scratch::at;
use crate::system::host;

/// `python -m` would otherwise import the bare checkout, when it is run there.
const FINDER: &str = include_str!("sitecustomize.py");
/// Where projects keep their packages.
const LAYOUTS: [&str; 3] = ["", "src", "python"];
const SHOWN: usize = 3;

#[derive(Clone)]
pub struct Checkout {
    /// As it is imported.
    pub package: String,
    pub root: PathBuf,
    /// The package's own folder in it.
    folder: PathBuf,
}

/// From a link's path to its target.
type Links = BTreeMap<PathBuf, PathBuf>;

/// `PACKAGE=DIR`
impl FromStr for Checkout {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let parts = text.split_once('=').map(|(name, folder)| (name.replace('-', "_"), folder));
        let (package, written) =
            parts.filter(|(name, _)| !name.is_empty() && is_identifier(name)).ok_or_else(|| {
                Diagnostic::bad_input(format!("`--dev {text}` names no package"))
                    .hint("write `--dev deepspeed=./DeepSpeed`")
            })?;
        // A shell leaves a tilde after `=` alone.
        let in_home = written
            .strip_prefix("~/")
            .and_then(|rest| Some(host::path_variable("HOME")?.join(rest)));
        let named = in_home.unwrap_or(written.into()).canonicalize().unwrap_or_default();
        let roots = named.ancestors().take(if named.ends_with(&package) { 2 } else { 1 });
        let mut candidates =
            roots.flat_map(|root| LAYOUTS.map(|it| (root, root.join(it).join(&package))));
        let (root, folder) =
            candidates.find(|(root, it)| root.is_absolute() && it.is_dir()).ok_or_else(|| {
                Diagnostic::bad_input(format!("there is no package `{package}` in `{written}`"))
                .hint("name the package as it is imported, and the checkout that holds its folder")
            })?;
        Ok(Self { root: root.into(), folder, package })
    }
}

impl Checkout {
    pub(super) fn add_to(
        &self,
        container: &mut Container,
        image: &Runnable,
        caches: &Path,
    ) -> Result<()> {
        let (installed, node) = self.installed(image)?;
        let mut merger = Merger { ignored: self.ignored(), links: Links::new() };
        merger.merge(
            Path::new(&self.package),
            &self.folder,
            &at(Path::new("/"), &installed),
            node,
        )?;
        let mut links = merger.links;
        // A wheel's extensions find their libraries at `../NAME.libs`.
        let packages = split(&installed).0;
        let siblings =
            image.files.tree.follow(packages).into_iter().flat_map(|it| it.children.keys());
        for name in siblings.filter(|name| name.ends_with(b".libs")) {
            links.insert(OsStr::from_bytes(name).into(), at(Path::new("/"), &join(packages, name)));
        }

        let as_bytes = Vec::from_iter(links.iter().map(|(a, b)| (a.as_os_str(), b.as_os_str())));
        let tree = caches.join(format!("dev-{}", Digest::of_value(&(as_bytes, FINDER)).short()));
        if !tree.exists() {
            let draft = tempfile::tempdir_in(caches)?;
            for (link, target) in &links {
                fs_err::create_dir_all(draft.path().join(link).with_file_name(""))?;
                fs_err::os::unix::fs::symlink(target, draft.path().join(link))?;
            }
            fs_err::write(draft.path().join("sitecustomize.py"), FINDER)?;
            // Another rank may have been first.
            fs_err::rename(draft.path(), &tree)
                .or_else(|error| tree.exists().then_some(()).ok_or(error))?;
        }
        let tree = text_of(&tree, &[':'])?;
        container.env.prepend("PYTHONPATH", tree);
        container.env.prepend("IMGBUILD_DEV", &format!("{tree}/{}", self.package));
        container.binds.push(Bind::in_place(&self.root));
        Ok(())
    }

    /// What git ignores in the package's folder. Nothing, if it is no repository.
    fn ignored(&self) -> BTreeSet<PathBuf> {
        let mut git = Command::new("git");
        git.args(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]);
        let listing =
            git.current_dir(&self.folder).output().map(|it| it.stdout).unwrap_or_default();
        listing.split_str("\0").map(|path| at(&self.folder, path)).collect()
    }

    /// The package's folder in the image: on its `PYTHONPATH`, or else nearest to its Python.
    fn installed<'a>(&self, image: &'a Runnable) -> Result<(BString, &'a Node)> {
        let files = &image.files;
        let python = files.find_program("python3").unwrap_or_default();
        let prefix = split(split(&python).0).0;
        let of_packages =
            files.tree.walk().map(|it| it.0).filter(|path| path.ends_with(b"-packages"));
        let mut of_packages = Vec::from_iter(of_packages);
        of_packages.sort_by_key(|folder| (!is_inside(folder, prefix), folder.len()));
        let candidates = files.folders_in("PYTHONPATH").into_iter().chain(of_packages);
        let mut found =
            candidates.map(|folder| join(&folder, self.package.as_bytes())).filter_map(|path| {
                let node = files.tree.follow(&path).filter(|node| node.is_directory())?;
                Some((path, node))
            });
        found.next().with_context(|| {
            Diagnostic::bad_input(format!("the image has no package `{}`", self.package))
                .hint("for code that is not in the image, give `--bind DIR --env PYTHONPATH=DIR`")
        })
    }

    /// Why the image's compiled code may not fit this checkout.
    pub(super) fn doubt(&self, image: &Runnable) -> Result<Option<String>> {
        let (installed, _) = self.installed(image)?;
        let mut paths = image.files.tree.walk().map(|it| it.0);
        let Some(library) =
            paths.find(|it| is_inside(it, &installed) && it.ends_with(b".so")).or_else(|| {
                Some(join(&installed, b"__init__.py")).filter(|it| image.files.is_scripted(it))
            })
        else {
            return Ok(None);
        };
        let layer = image.files.scripted_by(&library);
        let list =
            layer.map(|it| image.files.text(format!("{NATIVE_SOURCES}/{it}"))).unwrap_or_default();
        if list.is_empty() {
            return Ok(library.ends_with(b".so").then(|| {
                format!("the image does not say what `{}` was compiled from; it may not fit the checkout", self.package)
            }));
        }
        // A file that the checkout lacks may be generated, or lie in a submodule that was not fetched.
        let has_changed = |(hash, path): &(&str, &str)| {
            std::fs::read(self.root.join(path))
                .is_ok_and(|content| Digest::of(content).hex() != *hash)
        };
        let lines = list.to_str()?.lines().filter_map(|line| line.split_once("  "));
        let changed = Vec::from_iter(lines.filter(has_changed).map(|(_, path)| path));
        let more = match changed.len().saturating_sub(SHOWN) {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Ok((!changed.is_empty()).then(|| {
            format!(
                "`{}` was compiled from other sources than the checkout's: {}{more}; make the image again to use those",
                self.package,
                quoted_list(changed.iter().take(SHOWN))
            )
        }))
    }
}

struct Merger {
    ignored: BTreeSet<PathBuf>,
    links: Links,
}

impl Merger {
    /// The checkout's files win, but for those that a build on the host has left there.
    fn merge(&mut self, path: &Path, checkout: &Path, installed: &Path, node: &Node) -> Result<()> {
        let of_image = node.children.keys().map(|name| OsStr::from_bytes(name).to_owned());
        let names: BTreeSet<_> = of_image.chain(host::list(checkout)?).collect();
        for name in names.into_iter().filter(|name| name != "__pycache__") {
            let path = path.join(&name);
            let theirs = checkout.join(&name);
            let ours = installed.join(&name);
            let is_usable = theirs.exists() && theirs.extension().is_none_or(|it| it != "so");
            let target = match node.children.get(name.as_bytes()) {
                Some(child) if child.is_directory() && theirs.is_dir() => {
                    self.merge(&path, &theirs, &ours, child)?;
                    continue;
                }
                Some(_) if !is_usable || self.ignored.contains(&theirs) => ours,
                _ if is_usable => theirs,
                _ => continue,
            };
            self.links.insert(path, target);
        }
        Ok(())
    }
}
