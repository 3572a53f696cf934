//! Finds what an ordinary user cannot read. Apptainer runs an image as whoever starts it.

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use crate::base::image_path::{is_inside, split};
use crate::format::tree::{Kind, Node};
use crate::image::Files;
use crate::recipe::spec::Check;

/// Every system keeps secrets and state here, and rightly closes them.
const PRIVATE_FOLDERS: [&str; 7] = ["boot", "etc", "home", "root", "run", "tmp", "var"];
const SET_ID: u16 = 0o6000;

pub fn judge(subject: &Files) -> Vec<Finding> {
    let searched = [subject.folders_in("PATH"), subject.folders_in("LD_LIBRARY_PATH")].concat();
    let mut findings = Vec::new();
    let mut closed = None::<BString>;
    for (path, node) in subject.tree.walk().filter(|_| !subject.is_one_file) {
        let is_searched = |folder: &BString| split(&path).0 == folder;
        let is_command = node.meta.mode & 0o100 != 0 && searched.iter().any(is_searched);
        let (needed, verb) = match node.kind {
            Kind::Directory => (0o5, "open"),
            Kind::File { .. } if is_command => (0o5, "run"),
            Kind::File { .. } => (0o4, "read"),
            _ => continue,
        };
        let is_for_root = !node.is_directory()
            && (node.meta.mode & SET_ID != 0 || split(&path).0.ends_with(b"sbin"));
        if node.meta.mode & needed == needed
            || is_for_root
            || closed.as_ref().is_some_and(|it| is_inside(&path, it))
        {
            continue;
        }
        let is_on_a_path = is_command
            || searched
                .iter()
                .any(|it| *it == path || is_inside(it, &path) && subject.tree.get(it).is_some());
        if let Some(level) = level(subject, path.as_bstr(), node, is_on_a_path) {
            findings.push(subject.finding(level, Check::Permissions, path.as_bstr()).says(
                format!("has mode {:04o}, so an ordinary user cannot {verb} it", node.meta.mode),
                "run `chmod -R a+rX` on it, or install it under `/opt`",
            ));
        }
        closed = Some(path);
    }
    findings
}

fn level(subject: &Files, path: &BStr, node: &Node, is_on_a_path: bool) -> Option<Level> {
    let top = path.split_str("/").next().unwrap_or_default();
    let is_private = PRIVATE_FOLDERS.iter().any(|folder| top == folder.as_bytes());
    let is_software = is_software(split(path).1, node);
    match (is_software, is_private) {
        // A folder on this machine is its owner's to run. It matters once it is shared.
        _ if subject.is_on_host => is_software.then_some(Level::Warning),
        _ if is_on_a_path => Some(Level::Error),
        (true, false) if !subject.is_from_vendor(path) => Some(Level::Error),
        (true, _) => Some(Level::Warning),
        (false, false) if !subject.is_from_vendor(path) => Some(Level::Warning),
        (false, _) => None,
    }
}

fn is_software(name: &BStr, node: &Node) -> bool {
    let is_named_so = name.ends_with(b".py") || name.ends_with(b".so") || name.contains_str(".so.");
    matches!(node.kind, Kind::File { .. }) && (node.meta.mode & 0o100 != 0 || is_named_so)
        || node.children.iter().any(|(name, child)| is_software(name.as_bstr(), child))
}
