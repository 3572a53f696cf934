//! Images that a name should not lead to in silence, although nothing was edited.

use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

#[test]
fn a_resumed_image_is_not_pushed_and_starts_no_clean_build() {
    let project = Project::with_word("");
    let registry = Registry::start();
    let push = |image: &str| project.imgbuild(&format!("push {image} {}", registry.docker("app")));
    project.make();
    project.set_word("new").imgbuild("make app --resume").fails(0, "Resuming");
    let resumed = project.digest_of("out/app.sif");
    push("app").fails(2, "comes from `--resume`");
    push("out/app.oci").succeeds();
    let commands = ["run app --dry-run", "job app --site ours"];
    for command in commands {
        project.imgbuild(command).fails(0, "comes from `--resume`");
    }
    project.set_word("newer");
    for command in commands {
        project.imgbuild(command).fails(2, "run `imgbuild make app --resume`");
    }
    assert_eq!(project.digest_of("out/app.sif"), resumed);
    project.make();
    push("app").succeeds();
}

#[test]
fn a_known_failure_of_a_test_or_of_the_check_is_not_passed_over() {
    let registry = Registry::start();
    let damaged =
        r"build.run = 'head -c 100 /bin/busybox > /bin/cut-short; chmod +x /bin/cut-short'";
    for (gate, keys) in [("test", "test = [{ run = 'false' }]"), ("check", damaged)] {
        let project = Project::with_word(keys);
        let push = || project.imgbuild(&format!("push app {}", registry.docker("app")));
        let run = || project.imgbuild("run app --dry-run");
        let skip = format!("make app --no-{gate}");
        let complaint = format!("failed a {gate} when");
        project.imgbuild(&skip).succeeds();
        assert_eq!(run().outcome().stderr, "");
        push().succeeds();

        project.imgbuild("make app").fails(1, "");
        run().fails(0, &complaint);
        project.sh("SLURM_JOB_ID=3 imgbuild run app --dry-run").fails(0, &complaint);
        push().fails(2, &complaint);

        project.imgbuild(&skip).succeeds();
        push().fails(0, &complaint);
        project.spec("layers = ['word']").make();
        assert_eq!(run().outcome().stderr, "");
    }
}

#[test]
fn overrides_do_not_take_the_name_of_another_image() {
    let project = Project::with_word("");
    let spec = "base = 'oci:../base'";
    project.write("specs/app-x-1.toml", spec).write("other/app-x-2.toml", spec);
    project.imgbuild("make other/app-x-2.toml").succeeds();
    let theirs = project.digest_of("out/app-x-2.sif");
    for x in [1, 2] {
        let make = || project.imgbuild(&format!("make app --set x={x} --json")).json();
        let name = make()["images"][0]["name"].as_str().unwrap().to_owned();
        assert_eq!(project.word_in(&name), format!("old{x}"));
        assert_eq!(make()["images"][0]["name"], name);
    }
    assert!(!project.path("out/app-x-1.sif").exists());
    assert_eq!(project.digest_of("out/app-x-2.sif"), theirs);
}

#[test]
fn an_image_whose_spec_is_gone_is_pushed_only_by_its_path() {
    let project = Project::with_word("");
    let registry = Registry::start();
    let push = |image: &str| project.imgbuild(&format!("push {image} {}", registry.docker("app")));
    project.make();
    project.set_word("new").sh("mv specs/app.toml specs/renamed.toml").succeeds();
    let refusal = push("app").fails(2, "its spec is gone");
    assert!(refusal.contains("name `out/app.oci` instead"), "{refusal}");
    push("out/app.oci").succeeds();
}

#[test]
fn a_batch_job_is_told_of_a_later_build_in_another_format() {
    let project = Project::with_word("");
    project.make();
    project.set_word("new").imgbuild("make app --format oci").succeeds();
    project
        .sh("SLURM_JOB_ID=3 imgbuild run app --dry-run")
        .fails(0, "`out/app.sif` is not the latest build: that was written only as `out/app.oci`");
}
