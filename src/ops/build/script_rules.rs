//! Refuses changes that a layer's script must not make, such as editing dpkg's state.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use bstr::ByteSlice;

use crate::base::diagnostic::Diagnostic;
use crate::base::image_path::{is_inside, split};
use crate::format::tree::{Entry, Kind, Node, Tree};
use crate::packages::pypi::installed::distribution_at;
use crate::recipe::plan::{Action, Step};
use crate::storage::scratch::path_in;
use crate::storage::store::Output;

/// Checks the `changes` that a script made to `before`. Their files are in `upper`.
pub fn check(changes: &[Entry], upper: &Path, before: &Tree) -> Result<()> {
    for change in changes {
        check_dpkg_state(change)?;
        check_replaced_link(change, before)?;
    }
    for change in changes {
        check_editable_install(change, upper)?;
    }
    Ok(())
}

fn check_dpkg_state(change: &Entry) -> Result<()> {
    let path = &change.path;
    let is_dpkg_state = (path == "var/lib/dpkg" || is_inside(path, b"var/lib/dpkg"))
        && !is_inside(path, b"var/lib/dpkg/alternatives")
        && !path.contains_str("/lock");
    if is_dpkg_state && change.kind != Kind::Directory {
        bail!(
            Diagnostic::failure(format!("the script changed dpkg's state (`/{path}`)"))
                .hint("list Debian packages under `deb`, or under `build.deb` for the build only")
        );
    }
    Ok(())
}

fn check_replaced_link(change: &Entry, before: &Tree) -> Result<()> {
    let path = &change.path;
    let was_link_to_folder = before.get(path).is_some_and(|old| !old.is_directory())
        && before.follow(path).is_some_and(Node::is_directory);
    if was_link_to_folder && change.kind == Kind::Directory {
        bail!(
            Diagnostic::failure(format!("the script put a folder in place of the link `/{path}`"))
                .hint("write through the link instead; with tar, pass `--keep-directory-symlink`")
        );
    }
    Ok(())
}

/// The Python packages that `changes` replace or remove, with their old versions.
pub fn replaced_packages(changes: &[Entry], before: &Tree) -> BTreeMap<String, String> {
    let replaced = changes.iter().filter_map(|change| match change.path.strip_suffix(b"/RECORD") {
        Some(folder) if before.get(&change.path).is_some() => distribution_at(folder),
        _ if change.kind == Kind::Whiteout => distribution_at(&change.path),
        _ => None,
    });
    replaced.collect()
}

/// A script must not replace a locked package unnoticed, as pip does when it swaps ROCm's torch for CUDA's.
///
/// `supplies` changes no byte of an output, so it is in no key, and a cached output is checked again.
pub fn check_supplies(step: &Step, output: &Output) -> Result<()> {
    let Action::Script { supplies, .. } = &step.action else { return Ok(()) };
    if let Some((name, version)) =
        output.replaced.iter().find(|(name, _)| !supplies.contains(*name))
    {
        bail!(
            Diagnostic::failure(format!("the script replaced or removed the Python package {name} {version}"))
                .hint(format!("give pip `--no-deps`; if that is what the layer is for, add `supplies = [\"pypi:{name}==VERSION\"]`"))
        );
    }
    Ok(())
}

/// `pip install -e` leaves a pointer to the source, and `/build` is in no image.
fn check_editable_install(change: &Entry, upper: &Path) -> Result<()> {
    let (folder, name) = split(&change.path);
    let is_pointer = name.ends_with(b".pth")
        || name.ends_with(b".egg-link")
        || name.starts_with(b"_") && name.contains_str("editable");
    if !is_pointer || !folder.ends_with(b"-packages") || !matches!(change.kind, Kind::File { .. }) {
        return Ok(());
    }
    let text = fs_err::read(path_in(upper, &change.path))?;
    let mut words = text.split(|byte| b"\n'\"".contains(byte));
    if words.any(|word| word == b"/build" || word.starts_with(b"/build/")) {
        bail!(
            Diagnostic::failure(format!("the script installed a package in place: `/{}` points into /build, which is in no image", change.path))
                .hint("leave `-e` out, or list the folder under `pypi` and let imgbuild build it")
        );
    }
    Ok(())
}
