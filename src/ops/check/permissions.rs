//! Finds what an ordinary user cannot read. Apptainer runs an image as whoever starts it.

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use crate::base::image_path::{is_inside, split};
use crate::format::tree::{Kind, Node};
use crate::image::Files;
use crate::recipe::spec::Check;

/// Every system keeps secrets and state here, and is right to protect them.
const PRIVATE_FOLDERS: [&str; 7] = ["boot", "etc", "home", "root", "run", "tmp", "var"];
const SET_UID_OR_GID: u16 = 0o6000;
const OWNER_EXECUTE: u16 = 0o100;
const OTHERS_READ: u16 = 0o4;
const OTHERS_READ_EXECUTE: u16 = 0o5;

pub fn check(files: &Files) -> Vec<Finding> {
    if files.is_one_file {
        return Vec::new();
    }
    let search_path = [files.search_path("PATH"), files.search_path("LD_LIBRARY_PATH")].concat();
    let mut findings = Vec::new();
    // Nothing inside an inaccessible folder is reported.
    let mut last_inaccessible: Option<BString> = None;
    for (path, node) in files.tree.walk() {
        let (parent, _) = split(&path);
        let mode = node.meta.mode;
        let is_command =
            mode & OWNER_EXECUTE != 0 && search_path.iter().any(|folder| parent == folder);
        let (needed, verb) = match node.kind {
            Kind::Directory => (OTHERS_READ_EXECUTE, "open"),
            Kind::File { .. } if is_command => (OTHERS_READ_EXECUTE, "run"),
            Kind::File { .. } => (OTHERS_READ, "read"),
            _ => continue,
        };
        let is_for_root =
            !node.is_directory() && (mode & SET_UID_OR_GID != 0 || parent.ends_with(b"sbin"));
        if mode & needed == needed
            || is_for_root
            || last_inaccessible.as_ref().is_some_and(|folder| is_inside(&path, folder))
        {
            continue;
        }
        let is_on_search_path = is_command
            || search_path.iter().any(|folder| {
                *folder == path || is_inside(folder, &path) && files.tree.get(folder).is_some()
            });
        if let Some(level) = level(files, path.as_bstr(), node, is_on_search_path) {
            findings.push(Finding::new(
                files,
                level,
                Check::Permissions,
                path.as_bstr(),
                format!("has mode {mode:04o}, so an ordinary user cannot {verb} it"),
                "run `chmod -R a+rX` on it, or install it under `/opt`",
            ));
        }
        last_inaccessible = Some(path);
    }
    findings
}

fn level(files: &Files, path: &BStr, node: &Node, is_on_search_path: bool) -> Option<Level> {
    let top = path.split_str("/").next().unwrap_or_default();
    let is_private = PRIVATE_FOLDERS.iter().any(|folder| top == folder.as_bytes());
    let is_software = is_software(split(path).1, node);
    match (is_software, is_private) {
        // The owner of a folder on this machine can run it. Its modes matter only once it is shared.
        _ if files.is_on_host => is_software.then_some(Level::Warning),
        _ if is_on_search_path => Some(Level::Error),
        (true, false) if !files.is_from_vendor(path) => Some(Level::Error),
        (true, _) => Some(Level::Warning),
        (false, false) if !files.is_from_vendor(path) => Some(Level::Warning),
        (false, _) => None,
    }
}

/// Whether `node` is a program, a library or a Python file, or a folder that holds one.
fn is_software(name: &BStr, node: &Node) -> bool {
    let has_code_suffix =
        name.ends_with(b".py") || name.ends_with(b".so") || name.contains_str(".so.");
    let is_executable = node.meta.mode & OWNER_EXECUTE != 0;
    matches!(node.kind, Kind::File { .. }) && (is_executable || has_code_suffix)
        || node.children.iter().any(|(name, child)| is_software(name.as_bstr(), child))
}
