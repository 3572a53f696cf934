//! Names, folders and values that are unusual.

use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

#[test]
fn a_file_with_the_name_of_a_spec_does_not_hide_it() {
    let project = Project::with_word("");
    let registry = Registry::start();
    project.write("app", "the project's own program").write("other", "notes");
    let script = format!(
        "imgbuild make app; imgbuild make app --name other; imgbuild verify app
        for name in app other; do
            imgbuild inspect $name; imgbuild check $name; imgbuild diff $name $name
            imgbuild push $name {}; imgbuild job $name --site ours
        done",
        registry.docker("app")
    );
    project.sh(&script).succeeds();
    assert_eq!(project.word_in("app"), "old");
    project.imgbuild("inspect ./app").fails(2, "it is not a SIF");

    project.imgbuild("bundle app -o kept.bundle").succeeds();
    project.sh("mv kept.bundle app").succeeds();
    project.set_word("new").make();
    assert_eq!(project.cat("word"), "new\n");
}

#[test]
fn a_current_folder_that_is_not_utf8_works_or_is_named() {
    let project = Project::with_word("");
    let registry = Registry::start();
    project.sh("mkdir $'caf\\xe9'; mv specs layers base caf*").succeeds();
    let inside = |script: &str| project.sh(&format!("cd caf*; {script}"));
    let script = format!(
        "export IMGBUILD_STORE=$PWD/store
        for command in lock plan make check inspect verify bundle; do imgbuild $command app --json; done
        imgbuild push app {}; imgbuild pull base --json; imgbuild list --json; imgbuild cache info
        imgbuild init new --json",
        registry.docker("app")
    );
    inside(&script).succeeds();
    inside("imgbuild run oci:base --dry-run").succeeds();
    for command in ["run app", "run app --runtime podman", "job app --site ours"] {
        inside(&format!("imgbuild {command}")).fails(2, "is not UTF-8");
    }
}

#[test]
fn a_nul_in_a_variable_is_refused() {
    let project = Project::new();
    for keys in [
        "vars.v = \"a\\u0000b\"\nbuild.run = 'echo $v'",
        "vars.v = \"a\\u0000b\"\n[[test]]\nrun = 'echo $v'",
        "env.V = \"a\\u0000b\"",
        "build = { env.V = \"a\\u0000b\", run = 'true' }",
    ] {
        project.spec(keys).imgbuild("make app").fails(2, "NUL character");
    }
}

#[test]
fn podman_takes_a_layout_that_the_store_lacks_and_refuses_other_references() {
    let project = Project::new();
    let registry = Registry::start();
    project.imgbuild("run oci:base --runtime podman --dry-run").succeeds();
    // Here the store has the layout's first blob, and lacks the others.
    project.spec("").sh("IMGBUILD_STORE=other imgbuild make app").succeeds();
    let command = project.imgbuild("run oci:out/app.oci --runtime podman --dry-run").succeeds();
    assert!(command.contains("/out/app.oci"), "{command}");
    project
        .imgbuild(&format!("run {} --runtime podman", registry.docker("app")))
        .fails(2, "podman needs a `.oci` here");
}
