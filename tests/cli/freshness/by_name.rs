//! `run`, `job` and `push` by name, after the spec has changed.

use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

fn push(project: &Project, registry: &Registry, arguments: &str) -> std::process::Command {
    project.imgbuild(&format!("push {arguments} {}", registry.docker("app")))
}

/// The targets in the index that was pushed.
fn pushed_targets(project: &Project, registry: &Registry) -> String {
    let index = format!("skopeo inspect --raw --tls-verify=false {}", registry.docker("app"));
    let filter = r#"[.manifests[].annotations."imgbuild.target"] | join(" ")"#;
    project.sh(&format!("{index} | jq -j '{filter}'")).succeeds()
}

#[test]
fn after_an_edit_push_refuses_and_run_and_job_build() {
    let project = Project::with_word("");
    let registry = Registry::start();
    assert_eq!(project.word_in("app"), "old");
    project.make();
    assert_eq!(project.imgbuild("run app --dry-run").outcome().stderr, "");

    project.set_word("new");
    let refusal = push(&project, &registry, "app").fails(2, "is older than its recipes");
    assert!(refusal.contains("run `imgbuild make app` first"), "{refusal}");
    push(&project, &registry, "out/app.oci").succeeds();
    assert_eq!(project.word_in("app"), "new");
    push(&project, &registry, "app").succeeds();

    let script = project.set_word("newer").imgbuild("job app --site ours").succeeds();
    assert!(script.starts_with("#!/bin/bash\n"), "{script}");
    assert_eq!(project.cat("word"), "newer\n");
}

#[test]
fn every_kind_of_input_makes_an_image_stale() {
    let project = Project::with_word("sources.code.path = '../code'\nbuild.run = 'cp code/f /f'");
    let registry = Registry::start();
    project.write("code/f", "1").make();
    for (edit, complaint) in [
        ("echo 2 > code/f", "is older than its sources: `spec/code`"),
        ("printf \"\\nenv.A = 'b'\" >> specs/app.toml", "is older than its recipes"),
        ("umoci config --image base:latest --config.env C=d", "or its lock"),
    ] {
        project.sh(edit).succeeds();
        push(&project, &registry, "app").fails(2, complaint);
        project.imgbuild("run app --dry-run").fails(0, complaint);
    }
    assert_eq!(project.imgbuild("run app -- sh -c 'echo $(cat /f)$A$C'").succeeds(), "2bd\n");
}

#[test]
fn the_record_and_the_pins_are_no_edit_of_a_source_that_holds_them() {
    let keys =
        "sources.all = { path = '..', exclude = ['store', 'scratch', 'disk'] }\nbuild.run = 'true'";
    let project = Project::with_word(keys);
    project.make();
    project.imgbuild("job app --site ours").succeeds();
    assert_eq!(project.imgbuild("run app --dry-run").outcome().stderr, "");
}

#[test]
fn an_edit_to_the_checkout_of_dev_builds_nothing() {
    let install =
        "mkdir -p /usr/lib/python3/site-packages; cp -r code/toy /usr/lib/python3/site-packages";
    let project =
        Project::with_word(&format!("sources.code.path = '../code'\nbuild.run = '{install}'"));
    project.write("code/toy/__init__.py", "1").make();
    let before = project.digest_of("out/app.sif");
    let run = "run app --dev toy=code --dry-run";
    project
        .write("code/toy/__init__.py", "2")
        .imgbuild(run)
        .fails(0, "only the checkout of `--dev`");
    assert_eq!(project.digest_of("out/app.sif"), before);
    project.set_word("new").imgbuild(run).succeeds();
    assert_eq!(project.cat("word"), "new\n");
}

#[test]
fn after_a_failed_make_nothing_takes_the_old_image() {
    let project = Project::with_word("");
    let registry = Registry::start();
    project.make();
    project.layer("word", "build.run = 'echo broken >&2; false'");
    for command in ["make app", "run app -- touch started", "job app --site ours"] {
        project.imgbuild(command).fails(1, "broken");
    }
    assert!(!project.path("started").exists());
    push(&project, &registry, "app").fails(2, "is older than its recipes");
    assert_eq!(project.word_in("out/app.sif"), "old");
}

#[test]
fn a_format_that_make_left_out_is_not_taken() {
    let project = Project::with_word("");
    let registry = Registry::start();
    project.make();
    project.set_word("new").imgbuild("make app --format oci").succeeds();
    project.sh("touch out/app.sif").succeeds();
    project
        .imgbuild(&format!("push app oras://{}/sif", registry.address))
        .fails(2, "`out/app.sif` is not the image that was written last");
    assert_eq!(
        project.imgbuild("inspect app").succeeds(),
        project.imgbuild("inspect out/app.oci").succeeds()
    );
    assert_eq!(project.word_in("app"), "new");
}

#[test]
fn a_target_that_was_removed_is_not_taken() {
    let project = Project::with_word("gpus = ['sm_80', 'sm_86']");
    let registry = Registry::start();
    project.sh("imgbuild make app; imgbuild make app --name other").succeeds();
    project.spec("layers = ['word']\ngpus = ['sm_80']");
    for name in ["app", "other"] {
        push(&project, &registry, name).fails(2, "is older than its recipes");
        let command = project.imgbuild(&format!("run {name} --gpu sm_86 --dry-run")).succeeds();
        assert!(command.contains(&format!("{name}-sm_80.sif")), "{command}");
        push(&project, &registry, name).succeeds();
        assert_eq!(pushed_targets(&project, &registry), "sm_80");
    }
    assert!(project.path("out/app-sm_86.sif").exists());
}

#[test]
fn a_new_variant_is_not_pushed_with_an_old_one() {
    let project = Project::with_word("gpus = ['gfx90a', 'sm_80']");
    let registry = Registry::start();
    project.make();
    project.set_word("new").imgbuild("make app --gpu gfx90a").succeeds();
    push(&project, &registry, "app").fails(2, "`out/app-sm_80.oci` is older than its recipes");
    push(&project, &registry, "app --gpu gfx90a").succeeds();
    assert_eq!(pushed_targets(&project, &registry), "gfx90a");

    project.make();
    project.imgbuild("make app --gpu sm_80 --set x=1 --name app").succeeds();
    push(&project, &registry, "app").fails(2, "`out/app-gfx90a.oci` was made with the spec's own");
}

#[test]
fn an_image_with_overrides_has_a_name_of_its_own() {
    let project = Project::with_word("");
    project.make();
    let ordinary = project.digest_of("out/app.sif");
    project.imgbuild("make app --set x=1").fails(0, "the image is called `app-x-1`");
    project.imgbuild("make app --without word").succeeds();
    assert!(project.path("out/app-without-word.sif").exists());
    assert_eq!(project.digest_of("out/app.sif"), ordinary);
    assert_eq!(project.set_word("new").word_in("app-x-1"), "new1");
    assert_eq!(project.digest_of("out/app.sif"), ordinary);

    // Whoever insists on the spec's name is reminded, until an ordinary `make`.
    project.imgbuild("make app --set x=2 --name app").succeeds();
    let outcome = project.set_word("newer").imgbuild("run app -- cat /word").outcome();
    assert_eq!(outcome.stdout, "newer2\n");
    assert!(outcome.stderr.contains("`app` was made with `--set x=2`"), "{}", outcome.stderr);
    project.make();
    assert_eq!(project.imgbuild("run app --dry-run").outcome().stderr, "");
}

#[test]
fn a_name_follows_its_spec_from_another_folder_and_after_a_move() {
    let project = Project::with_word("");
    let registry = Registry::start();
    project
        .sh("mkdir a; mv specs layers base a; imgbuild make a/specs/app.toml -o a/out; mv a b")
        .succeeds();
    push(&project, &registry, "app -o b/out").succeeds();
    project.sh("sed -i s/old/new/ b/layers/word.toml").succeeds();
    push(&project, &registry, "app -o b/out")
        .fails(2, "run `imgbuild make ./b/specs/app.toml -o b/out` first");
    assert_eq!(project.word_in("app -o b/out"), "new");
    project.sh("rm -r b/specs; imgbuild run app -o b/out --dry-run").fails(0, "its spec is gone");
}

#[test]
fn a_batch_script_in_a_source_s_folder_does_not_make_the_image_stale() {
    let project =
        Project::with_word("sources.code.path = '../code'\nbuild.run = 'ls code > /listed'");
    project.write("code/mine.sh", "#!/bin/bash\n# Written by me.\n").make();
    project.sh("for time in 1 2; do imgbuild job app --site ours > code/job.sh; done").succeeds();
    assert!(project.imgbuild("make app --locked --json").json()["ran"][0].is_null());
    assert_eq!(project.cat("listed"), "mine.sh\n");
}
