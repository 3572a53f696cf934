//! Runs the first pages of the manual as they stand.

use crate::harness::peers::APPTAINERS;
use crate::harness::{Project, Run};

/// A block that opens with a comment of a path is saved there. `sh` blocks are run, and `text` blocks
/// are lines that the block before them must have printed.
fn follow(page: &str) {
    let project = Project::with_shared_store().with_apptainer(APPTAINERS[0]);
    let mut printed = String::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => printed = project.sh(&format!("exec 2>&1\n{commands}")).succeeds(),
            ("text", lines) => {
                for line in lines.lines() {
                    assert!(printed.contains(line), "{printed}");
                }
            }
            ("console", _) => {}
            (_, file) => {
                project.write(file.lines().next().unwrap().rsplit(' ').next().unwrap(), file);
            }
        }
    }
    assert!(!printed.is_empty());
}

#[test]
fn start() {
    follow(include_str!("../../../docs/start.md"));
}

#[test]
fn write_a_layer() {
    follow(include_str!("../../../docs/layer.md"));
}
