//! The unpacked trees on which steps run.

use std::path::PathBuf;

use super::Fault;
use crate::harness::{Project, Run};

/// Makes an image whose script describes the folder `/low`, and returns that folder's unpacked copy.
fn unpacked_folder(project: &Project) -> PathBuf {
    project.layer("low", "build.run = 'mkdir /low; seq 9999 > /low/file; ln -s file /low/link'");
    describe(project, 0);
    project.path(project.sh("ls -d scratch/*/*/v1/*/*/trees/*/low").succeeds().trim())
}

/// Runs the script again, and returns what it saw.
fn describe(project: &Project, run: usize) -> String {
    let script = "(stat -c \"%a %N\" /low/*; md5sum /low/file) > /seen";
    project.spec(&format!("layers = ['low']\nbuild.run = '{script} # {run}'")).make();
    project.cat("seen")
}

#[test]
fn a_step_sees_no_change_to_a_tree_even_if_the_times_were_restored() {
    let project = Project::new();
    let folder = unpacked_folder(&project);
    let right = project.cat("seen");
    let changes = [
        "printf 2 | dd of=file conv=notrunc; touch -r . file",
        "chmod 600 file",
        "touch added",
        "ln -sf other link; touch -hr file . link",
    ];
    for (number, change) in changes.iter().enumerate() {
        project.sh(&format!("cd {}; {change}", folder.display())).succeeds();
        assert_eq!(describe(&project, number + 1), right, "{change}");
    }
}

#[test]
fn verify_reads_every_file_of_a_tree() {
    let project = Project::new();
    Fault::Rot.apply(&unpacked_folder(&project).join("file"));
    assert_eq!(project.imgbuild("verify app --json").json()["reproducible"], true);
}
