//! `verify` finds each step that cannot be reproduced, and each image that is not what it claims.

use serde_json::{Value, json};

use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

/// Asserts that `verify` fails, and returns the differences that it reports.
fn differences(project: &Project, arguments: &str) -> Vec<Value> {
    let outcome = project.imgbuild(&format!("verify {arguments} --json")).outcome();
    assert_eq!(outcome.status, 1, "{}", outcome.stderr);
    serde_json::from_str::<Value>(&outcome.stdout).unwrap()["differences"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn each_varying_step_is_named_with_its_files_and_cause_and_its_dependents_are_not() {
    let varying_steps = [
        ("cores", "echo make -j$JOBS > /f"),
        ("order", "for number in $(seq 40); do touch $number; done; find . -type f > /f"),
        ("path", "echo built in $(mktemp -d) > /f"),
        ("process-id", "echo $$ > /f"),
        ("randomness", "head -c 999 /dev/urandom > /f"),
        ("time", "date > /f"),
    ];
    let project = Project::new().with_unprivileged_user();
    for (cause, script) in varying_steps {
        let script = script.replace("/f", &format!("/{cause}"));
        project.layer(cause, &format!("build.run = '{script}'"));
    }
    project.spec(&format!(
        "layers = {:?}\nbuild.run = 'cp /time /copy'",
        varying_steps.map(|(cause, _)| cause)
    ));
    let found = differences(&project, "app --jobs 2");
    let reported: Vec<_> = found
        .iter()
        .map(|difference| {
            json!([
                difference["step"],
                difference["files"][0]["path"],
                difference["files"][0]["cause"]
            ])
        })
        .collect();
    let expected = varying_steps
        .map(|(cause, _)| json!([format!("{cause}: script"), format!("/{cause}"), cause]));
    assert_eq!(reported, expected);

    project.spec("build.run = 'touch /opt/run.$$'");
    insta::assert_snapshot!(project.imgbuild("verify app").outcome().stdout);
}

#[test]
fn a_deterministic_spec_is_reproduced_and_its_results_stay() {
    let project = Project::new().with_two_variants();
    let verified = project.imgbuild("verify app --json").json();
    let made = project.imgbuild("make app --json").json();
    assert_eq!(
        verified["digests"],
        json!([made["images"][0]["digest"], made["images"][1]["digest"]])
    );
    assert_eq!((&verified["steps"], &made["ran"]), (&json!(5), &json!([])));
}

#[test]
fn an_image_is_built_again_from_what_it_carries_and_a_forgery_is_found() {
    let home = Project::new();
    let other_user = Project::empty();
    let registry = Registry::start();
    home.imgbuild(&format!("push oci:base {}", registry.docker("base"))).succeeds();
    let spec = format!(
        "base = '{}'\nvars.v = ''\ngpus = ['gfx90a', 'sm_80']\nlayers = ['tool']",
        registry.docker("base")
    );
    home.write("specs/app.toml", spec)
        .layer("tool", "vars.v = ''\nbuild.run = 'echo honest $v > /tool'");
    let image = registry.docker("app");
    home.sh(&format!("imgbuild make app --set 'v=it s' --name app; imgbuild push app {image}"))
        .succeeds();
    other_user.sh(&format!("imgbuild verify {image} --gpu sm_80; imgbuild pull {image} --gpu gfx90a -o app.sif; imgbuild verify app.sif")).succeeds();

    other_user.sh("cp app.sif longer.sif; echo >> longer.sif").succeeds();
    assert!(
        differences(&other_user, "longer.sif")[0]["step"]
            .as_str()
            .unwrap()
            .starts_with("the SIF around")
    );

    // The forger's store has another output under the honest step's key.
    home.sh("honest=$(grep -l . store/v1/results/* | xargs ls -tr | head -1); ls store/v1/results/* > before
        sed -i s/honest/forged/ layers/tool.toml; imgbuild make app --set 'v=it s' --name app; sed -i s/forged/honest/ layers/tool.toml
        cp -f $(ls -tr store/v1/results/* | grep -vFf before | head -1) $honest; imgbuild make app --set 'v=it s' --name app").succeeds();
    let forged = home.path("out/app-sm_80.sif").display().to_string();
    for checker in [&other_user, &home] {
        let found = differences(checker, &forged);
        assert_eq!(
            json!([found[0]["step"], found[0]["files"][0]["path"]]),
            json!(["tool: script", "/tool"])
        );
    }
    // Layers that were only pulled have no hashes yet. Their files are not to blame.
    let found = differences(&Project::empty(), &forged.replace(".sif", ".oci"));
    assert!(!json!(found).to_string().contains("busybox"), "{found:?}");
}

#[test]
fn an_image_that_cannot_be_built_again_says_why() {
    let project = Project::new();
    project.spec("").make();
    project.imgbuild("verify oci:base").fails(2, "carries no recipes");
    project.imgbuild("verify out/app.sif").fails(2, "no local base");
    project.imgbuild("verify out/app.sif --set a=b").fails(2, "just as it was made");
    project.sh("umoci config --image out/app.oci:latest --config.label 'imgbuild.recipe=[\"./../x.toml\"]'").succeeds();
    project.imgbuild("verify out/app.oci").fails(2, "names no spec among its recipes");
}

#[test]
fn a_spec_from_another_project_travels_with_its_patches() {
    let registry = Registry::start();
    let project = Project::new();
    let base = registry.docker("base");
    project.imgbuild(&format!("push oci:base {base}")).succeeds();
    let source = "sources.s = { path = '../layers/code', patches = ['fix.patch'] }";
    project
        .write(
            "lab/specs/stack.toml",
            format!("base = '{base}'\n{source}\nbuild.run = 'cp s/file /'"),
        )
        .write("lab/layers/code/file", "one\n")
        .write("lab/specs/fix.patch", "--- a/file\n+++ b/file\n@@ -1 +1 @@\n-one\n+two\n")
        .write("mine/specs/app.toml", "extends = '../../lab/specs/stack.toml'");
    let made = project
        .sh("cd mine; imgbuild make app; imgbuild bundle app -o ../app.bundle >&2")
        .succeeds();
    project.sh("mv mine/out/app.sif .; rm -r lab mine; imgbuild verify app.sif").succeeds();
    assert_eq!(project.imgbuild("make app.bundle").succeeds(), made);
    assert_eq!(project.cat("file"), "two\n");
}
