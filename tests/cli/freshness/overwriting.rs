//! What commands find in the place of their output.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::harness::{Project, Run, peers};

/// Asserts that each of `commands` refuses to replace `file`, and leaves it as it is.
#[track_caller]
fn assert_kept(project: &Project, file: &str, commands: &[&str], complaint: &str) {
    let before = project.digest_of(file);
    for command in commands {
        let output = project.imgbuild(command).fails(2, complaint);
        assert!(!output.contains("start "), "{output}");
        assert_eq!(project.digest_of(file), before, "{command}");
    }
}

#[test]
fn a_sif_with_an_overlay_or_from_another_tool_is_kept() {
    let project = Project::with_word("");
    project.make();
    project.sh("apptainer overlay create --size 64 out/app.sif").succeeds();
    assert_eq!(project.imgbuild("run app --dry-run").outcome().stderr, "");
    project.set_word("new");
    let commands = ["make app", "run app", "job app --site ours", "pull base -o out/app.sif"];
    assert_kept(&project, "out/app.sif", &commands, "has an overlay");
    project.sh("rm -r out/.imgbuild").succeeds();
    assert_kept(&project, "out/app.sif", &commands[..1], "has an overlay");

    project.sh("rm out/app.sif; apptainer build --disable-cache out/app.sif oci:base").succeeds();
    assert_kept(&project, "out/app.sif", &commands, "is another tool's SIF");
    project.write("out/app.sif", "precious");
    assert_kept(&project, "out/app.sif", &commands, "is not an image");
}

#[test]
fn a_squashfs_or_a_layout_that_another_tool_has_written_is_kept() {
    let project = Project::with_word("");
    project.imgbuild("make app --format oci,sqsh").succeeds();
    project
        .sh("imgbuild pull base -o base.sqsh; imgbuild pull out/app.oci -o base.sqsh")
        .succeeds();
    project.set_word("new").sh("mksquashfs layers out/app.sqsh -noappend").succeeds();
    let commands = ["make app --format sqsh", "pull base -o out/app.sqsh"];
    assert_kept(&project, "out/app.sqsh", &commands, "is another tool's squashfs");

    project.sh("umoci config --image out/app.oci:latest --config.env MINE=1").succeeds();
    assert_kept(&project, "out/app.oci/index.json", &["make app"], "is in the way");
}

#[test]
fn a_sif_of_our_own_is_replaced_even_if_it_is_cut_short() {
    let project = Project::with_word("");
    project.make();
    project.sh("truncate -s 40000 out/app.sif").succeeds();
    project.make();
    assert_eq!(project.cat("word"), "old\n");
}

#[test]
fn no_other_command_writes_over_a_file_of_the_users() {
    let project = Project::with_word("");
    for (file, command, complaint) in [
        ("app.bundle", "bundle app", "is in the way"),
        ("base.sif", "pull base", "is in the way"),
        ("specs/mine.toml", "init mine", "is there already"),
        ("specs/sites/mine.toml", "doctor --write-site mine", "is there already"),
        ("specs/app.lock", "lock app", "specs/app.lock"),
    ] {
        assert_kept(project.write(file, "precious"), file, &[command], complaint);
    }
}

#[test]
fn two_makes_into_one_folder_are_both_whole_or_one_waits() {
    let project = Project::with_word("");
    let both = |options: &str| {
        let make = |x| format!("imgbuild make app --set x={x} {options}");
        project.sh(&format!("{} & {}; wait $!", make(1), make(2))).succeeds();
    };
    both("");
    both("--name app");
    assert_eq!(["app-x-1", "app-x-2"].map(|name| project.word_in(name)), ["old1", "old2"]);
    for name in ["app", "app-x-1", "app-x-2"] {
        let path = |ending| project.path(&format!("out/{name}.{ending}"));
        peers::assert_same_tree(&path("oci"), &path("sif"));
    }

    let lock = std::fs::File::open(project.path("out/.imgbuild/app.lock")).unwrap();
    lock.lock().unwrap();
    let before = project.digest_of("out/app.oci/index.json");
    let mut make = project.imgbuild("make app");
    let mut make = make.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(make.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("Waiting for another command")));
    assert_eq!(project.digest_of("out/app.oci/index.json"), before);
    lock.unlock().unwrap();
    assert!(make.wait().unwrap().success());
    assert_eq!(project.cat("word"), "old\n");
}
