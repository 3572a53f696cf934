//! What a release wrote can still be read, and the bytes of an image do not drift.
//!
//! `tests/fixtures/README.md` describes the files.

use serde_json::{Value, json};

use crate::harness::registry::Registry;
use crate::harness::{Project, Run, peers};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0");
/// The script records its environment. The release ran it with 77 jobs, and no test does.
const RELEASED_JOBS: &str = "\0JOBS=77\0";

/// Copies `path` of the fixtures into the project.
fn copy_fixture(project: &Project, path: &str) {
    project.sh(&format!("cp -r '{FIXTURES}/{path}' .")).succeeds();
}

/// A project with the fixtures' recipes and lock, and an empty store.
fn released_project() -> Project {
    let project = Project::empty();
    copy_fixture(&project, "project/.");
    let www = project.path("www");
    project.configure(&format!("mirrors.'https://example.invalid' = 'file://{}'", www.display()));
    project
}

/// Runs `make`, asserts that the image has the right files and the store is sound, and returns the report.
#[track_caller]
fn make_and_check(project: &Project, arguments: &str) -> Value {
    let report = project.imgbuild(&format!("make {arguments} --locked --jobs 2 --json")).json();
    let contents = ["etc/kept", "opt/local", "opt/remote"].map(|path| project.cat(path));
    assert_eq!(contents, ["kept\n", "local\n", "remote\n"]);
    assert!(project.cat("opt/zeros") == "\0".repeat(300_000));
    assert!(project.has("/opt/link") && !project.has("/etc/deleted"));
    peers::assert_same_tree(&project.path("out/app.oci"), &project.path("out/app.sif"));
    assert_undamaged(project, "store");
    report
}

#[track_caller]
fn assert_undamaged(project: &Project, store: &str) {
    let output = project.sh(&format!("IMGBUILD_STORE={store} imgbuild cache check")).succeeds();
    assert!(output.contains("nothing is damaged"), "{output}");
}

#[track_caller]
fn assert_reuses_the_released_result(project: &Project, arguments: &str) {
    let report = make_and_check(project, arguments);
    assert!(!report["ran"].as_array().unwrap().contains(&json!("tool: script")), "{report}");
    assert!(project.cat("opt/environment").contains(RELEASED_JOBS));
}

#[test]
fn a_store_keeps_its_results() {
    let project = released_project();
    copy_fixture(&project, "store");
    assert_undamaged(&project, "store");
    assert_reuses_the_released_result(&project, "app --offline");
    assert_eq!(project.imgbuild("cache gc --older-than 0 --json").json()["kept"]["files"], 0);
}

#[test]
fn a_new_step_runs_on_the_trees_in_scratch() {
    let project = released_project();
    copy_fixture(&project, "store");
    // Scratch is named after the user, the host and the boot, so imgbuild makes the folder.
    let scratch = "scratch/*/*/v1/*/*/";
    project.sh("IMGBUILD_STORE=other imgbuild make app; rm -rf out").succeeds();
    let restore = format!(
        "cd {scratch}; rm -rf ./*
        tar -xpf '{FIXTURES}/scratch.tar.gz' --no-same-owner --xattrs --xattrs-include='user.*'"
    );
    project.sh(&restore).succeeds();
    let file = project.sh(&format!("ls {scratch}trees/*/opt/zeros")).succeeds();
    let stamp = || project.sh(&format!("stat -c '%i %z' {file}")).succeeds();
    let before = stamp();

    project.write(
        "specs/app.toml",
        format!("build.run = 'ignored'\n{}", project.read("specs/app.toml")),
    );
    let report = make_and_check(&project, "app --offline");
    assert_eq!(report["ran"], json!(["spec: script", "finish", "spec: test 1"]));
    assert!(project.cat("opt/earlier-environment").contains(RELEASED_JOBS));
    assert_eq!(stamp(), before, "the tree was unpacked again");
}

#[test]
fn a_cache_in_a_folder_keeps_its_results() {
    let project = released_project();
    copy_fixture(&project, "cache");
    assert_undamaged(&project, "cache");
    assert_reuses_the_released_result(&project, "app --cache cache");
}

#[test]
fn a_cache_in_a_registry_keeps_its_results() {
    let project = released_project();
    let registry = Registry::start();
    let cache = registry.docker("cache");
    copy_fixture(&project, "registry");
    let upload = format!(
        "for tag in $(umoci list --layout registry); do
            skopeo --insecure-policy copy --preserve-digests --dest-tls-verify=false oci:registry:$tag {cache}:$tag
        done"
    );
    project.sh(&upload).succeeds();
    assert_reuses_the_released_result(&project, &format!("app --cache {cache}"));
}

/// A bundle holds inputs and no results, so it builds from nothing, or with a cache.
#[test]
fn a_bundle_builds_offline_and_finds_its_results_in_a_cache() {
    let alone = Project::empty();
    copy_fixture(&alone, "app.bundle");
    let report = make_and_check(&alone, "app.bundle --offline");
    assert_eq!(report["ran"], json!(["tool: script", "finish", "spec: test 1"]));
    assert!(!alone.cat("opt/environment").contains(RELEASED_JOBS));

    let with_cache = Project::empty();
    copy_fixture(&with_cache, "app.bundle");
    copy_fixture(&with_cache, "cache");
    assert_reuses_the_released_result(&with_cache, "app.bundle --offline --cache cache");
}

#[test]
fn locks_are_accepted_and_stay_unchanged() {
    let with_packages = Project::empty();
    copy_fixture(&with_packages, "packages/.");
    for name in ["hello", "python", "six"] {
        assert_eq!(with_packages.locked_versions(name).len(), 1, "{name}");
    }
    for project in [with_packages, released_project()] {
        let lock = project.read("specs/app.lock");
        project.imgbuild("plan app --locked --offline").succeeds();
        project.imgbuild("lock app --offline").succeeds();
        assert_eq!(project.read("specs/app.lock"), lock);
    }
}

/// Every input is a committed file, and every step runs. The image names imgbuild's version, so each
/// release updates these digests. At any other time, a change means that the same lock gives other bytes.
#[test]
fn a_whole_image_has_its_pinned_digests() {
    let project = released_project();
    let report = make_and_check(&project, "app");
    assert_eq!(
        report["images"][0]["digest"],
        "sha256:06f4936ecf07f0be020564d6d52b0f52e8fdccc717f9a4f0e6511fe62cdeef8a"
    );
    assert_eq!(
        project.digest_of("out/app.sif"),
        "5358f1e0d9df77a339ddecdd88c84555ea16e70f53df525e837d0b2f8698da45"
    );
}
