//! Implements `--dev`, which lays a checkout's Python over the compiled and generated files of the image's copy.
//!
//! The two are merged in a tree of links on the node's disk. An edit takes effect with no new tree, and
//! code that looks beside its own `__file__` finds what the build put there.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Result, bail};
use bstr::{BString, ByteSlice};

use super::bind::path_as_str;
use super::{Bind, Container, RunnableImage};
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::base::image_path::{is_inside, join, split};
use crate::base::shell_quoting::is_identifier;
use crate::format::tree::Node;
use crate::ops::resolve::provenance::NATIVE_SOURCES;
use crate::storage::scratch::path_in;
use crate::system::host;

/// Without this import hook, `python -m` would import the bare checkout when it is run there.
const IMPORT_HOOK: &str = include_str!("sitecustomize.py");
/// The folders in which projects keep their packages.
const PACKAGE_PARENTS: [&str; 3] = ["", "src", "python"];
/// A warning names no more changed files than this.
const MAX_SHOWN: usize = 3;

#[derive(Clone)]
pub struct DevCheckout {
    /// The name under which the package is imported.
    pub package: String,
    pub root: PathBuf,
    /// The package's own folder in the checkout.
    folder: PathBuf,
}

/// Maps the path of each link to its target.
type Links = BTreeMap<PathBuf, PathBuf>;

/// Parses `PACKAGE=DIR`. `DIR` is the checkout, or the package's folder in it.
impl FromStr for DevCheckout {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let (name, written) = text.split_once('=').unwrap_or_default();
        let package = name.replace('-', "_");
        if package.is_empty() || !is_identifier(&package) {
            return Err(Diagnostic::bad_input(format!("`--dev {text}` names no package"))
                .hint("write `--dev deepspeed=./DeepSpeed`"));
        }
        // A shell does not expand a tilde after `=`.
        let in_home = written
            .strip_prefix("~/")
            .and_then(|rest| Some(host::path_variable("HOME")?.join(rest)));
        if let Ok(named) = in_home.unwrap_or(written.into()).canonicalize() {
            for root in named.ancestors().take(if named.ends_with(&package) { 2 } else { 1 }) {
                for parent in PACKAGE_PARENTS {
                    let folder = root.join(parent).join(&package);
                    if folder.is_dir() {
                        return Ok(Self { package, root: root.into(), folder });
                    }
                }
            }
        }
        Err(Diagnostic::bad_input(format!("there is no package `{package}` in `{written}`"))
            .hint("name the package as it is imported, and the checkout that holds its folder"))
    }
}

impl DevCheckout {
    pub(super) fn add_to(
        &self,
        container: &mut Container,
        image: &RunnableImage,
        caches: &Path,
    ) -> Result<()> {
        let tree = create_link_tree(&self.plan_links(image)?, caches)?;
        let tree = path_as_str(&tree, &[':'])?;
        container.env.prepend("PYTHONPATH", tree);
        container.env.prepend("IMGBUILD_DEV", &format!("{tree}/{}", self.package));
        container.binds.push(Bind::in_place(&self.root));
        Ok(())
    }

    fn plan_links(&self, image: &RunnableImage) -> Result<Links> {
        let root = Path::new("/");
        let (installed, node) = self.find_in_image(image)?;
        let mut planner = LinkPlanner { git_ignored: self.git_ignored(), links: Links::new() };
        planner.add_folder(
            Path::new(&self.package),
            &self.folder,
            &path_in(root, &installed),
            node,
        )?;
        let mut links = planner.links;
        // A wheel's extensions find their libraries at `../NAME.libs`.
        let (packages, _) = split(&installed);
        for name in image.files.names_in(packages).filter(|name| name.ends_with(b".libs")) {
            links.insert(OsStr::from_bytes(name).into(), path_in(root, &join(packages, name)));
        }
        Ok(links)
    }

    /// The paths that git ignores in the package's folder. There are none outside a repository.
    fn git_ignored(&self) -> BTreeSet<PathBuf> {
        let listing = Command::new("git")
            .args(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"])
            .current_dir(&self.folder)
            .output()
            .map(|output| output.stdout)
            .unwrap_or_default();
        listing.split_str("\0").map(|path| path_in(&self.folder, path)).collect()
    }

    /// Finds the package's folder in the image: on its `PYTHONPATH`, or else nearest to its Python.
    fn find_in_image<'a>(&self, image: &'a RunnableImage) -> Result<(BString, &'a Node)> {
        let files = &image.files;
        let python = files.find_program("python3").unwrap_or_default();
        let (bin, _) = split(&python);
        let (prefix, _) = split(bin);
        let mut package_folders: Vec<_> = files
            .tree
            .walk()
            .map(|(path, _)| path)
            .filter(|path| path.ends_with(b"-packages"))
            .collect();
        package_folders.sort_by_key(|folder| (!is_inside(folder, prefix), folder.len()));
        for folder in files.search_path("PYTHONPATH").into_iter().chain(package_folders) {
            let path = join(&folder, self.package.as_bytes());
            if let Some(node) = files.tree.follow(&path)
                && node.is_directory()
            {
                return Ok((path, node));
            }
        }
        bail!(
            Diagnostic::bad_input(format!("the image has no package `{}`", self.package))
                .hint("for code that is not in the image, give `--bind DIR --env PYTHONPATH=DIR`")
        )
    }

    /// Says why the image's compiled code may not fit this checkout.
    pub(super) fn mismatch_warning(&self, image: &RunnableImage) -> Result<Option<String>> {
        let Self { package, root, .. } = self;
        let files = &image.files;
        let (installed, _) = self.find_in_image(image)?;
        let mut paths = files.tree.walk().map(|(path, _)| path);
        let extension = paths.find(|path| is_inside(path, &installed) && path.ends_with(b".so"));
        let has_extension = extension.is_some();
        let built_file = extension.unwrap_or_else(|| join(&installed, b"__init__.py"));
        let checksums = match files.script_layer(&built_file) {
            Some(layer) => files.read_or_empty(format!("{NATIVE_SOURCES}/{layer}")),
            None => Vec::new(),
        };
        if checksums.is_empty() {
            return Ok(has_extension.then(|| {
                format!("the image does not say what `{package}` was compiled from; it may not fit the checkout")
            }));
        }
        // A file that the checkout lacks may be generated, or be in a submodule that was not fetched.
        let changed: Vec<_> = checksums
            .to_str()?
            .lines()
            .filter_map(|line| line.split_once("  "))
            .filter(|(hash, path)| {
                std::fs::read(root.join(path))
                    .is_ok_and(|content| Digest::from_content(content).hex() != *hash)
            })
            .map(|(_, path)| path)
            .collect();
        if changed.is_empty() {
            return Ok(None);
        }
        let shown = quoted_list(changed.iter().take(MAX_SHOWN));
        let more = match changed.len().saturating_sub(MAX_SHOWN) {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Ok(Some(format!(
            "`{package}` was compiled from other sources than the checkout's: {shown}{more}; make the image again to use those"
        )))
    }
}

/// Creates `links` in a folder of `caches` that is named after them, unless it exists. Returns its path.
fn create_link_tree(links: &Links, caches: &Path) -> Result<PathBuf> {
    let pairs: Vec<_> =
        links.iter().map(|(link, target)| (link.as_os_str(), target.as_os_str())).collect();
    let tree = caches.join(format!("dev-{}", Digest::from_value(&(pairs, IMPORT_HOOK)).short()));
    if tree.exists() {
        return Ok(tree);
    }
    let temporary = tempfile::tempdir_in(caches)?;
    for (link, target) in links {
        let link = temporary.path().join(link);
        fs_err::create_dir_all(link.with_file_name(""))?;
        fs_err::os::unix::fs::symlink(target, link)?;
    }
    fs_err::write(temporary.path().join("sitecustomize.py"), IMPORT_HOOK)?;
    // The rename fails harmlessly if another rank was first.
    if let Err(error) = fs_err::rename(temporary.path(), &tree)
        && !tree.exists()
    {
        return Err(error.into());
    }
    Ok(tree)
}

/// Decides for each file of a package whether it is linked to the checkout or to the image.
struct LinkPlanner {
    git_ignored: BTreeSet<PathBuf>,
    links: Links,
}

impl LinkPlanner {
    /// The checkout's files win, except for those that a build on the host has left there.
    fn add_folder(
        &mut self,
        path: &Path,
        checkout: &Path,
        installed: &Path,
        node: &Node,
    ) -> Result<()> {
        let installed_names = node.children.keys().map(|name| OsStr::from_bytes(name).to_owned());
        let names: BTreeSet<_> = installed_names.chain(host::list(checkout)?).collect();
        for name in names.into_iter().filter(|name| name != "__pycache__") {
            let link = path.join(&name);
            let in_checkout = checkout.join(&name);
            let in_image = installed.join(&name);
            let is_usable = in_checkout.exists()
                && in_checkout.extension().is_none_or(|extension| extension != "so");
            let target = match node.children.get(name.as_bytes()) {
                Some(child) if child.is_directory() && in_checkout.is_dir() => {
                    self.add_folder(&link, &in_checkout, &in_image, child)?;
                    continue;
                }
                Some(_) if !is_usable || self.git_ignored.contains(&in_checkout) => in_image,
                _ if is_usable => in_checkout,
                _ => continue,
            };
            self.links.insert(link, target);
        }
        Ok(())
    }
}
