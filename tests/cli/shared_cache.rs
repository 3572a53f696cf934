//! A colleague with an empty store runs no step that someone else has run.

use serde_json::json;

use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

/// The compiler's output is random, so an image that comes out the same was not built again.
fn project() -> Project {
    let project = Project::new();
    let source = "sources.s.url = 'https://example.invalid/file'\n";
    project.layer("compiler", &format!("{source}build.run = 'head -c 900000 /dev/urandom > /cc'"));
    project.layer("program", "build_needs = ['compiler']\nbuild.run = 'md5sum /cc > /program'");
    project
        .layer("apart", "build.run = 'touch /apart'")
        .spec("layers = ['program', 'apart']\n[[test]]\nrun = 'ls /program'");
    project
}

/// The first builder alone can reach the compiler's source.
fn first_and_colleague(options: &str, settings: &str) -> (Project, Project, serde_json::Value) {
    let first = project();
    let colleague = project();
    first.write("www/file", "").configure(&format!(
        "{settings}\nmirrors.'https://example.invalid' = 'file://{}'",
        first.path("www").display()
    ));
    let made = first.imgbuild(&format!("make app {options} --cache-write --json")).json();
    colleague.write("specs/app.lock", first.read("specs/app.lock"));
    colleague
        .configure(&format!("{settings}\nmirrors.'https://example.invalid' = 'file:///nowhere'"));
    (first, colleague, made)
}

fn assert_shares(options: &str, settings: &str) {
    let (_first, colleague, made) = first_and_colleague(options, settings);
    let plan = colleague.imgbuild(&format!("plan app {options}")).succeeds();
    assert!(
        plan.contains("fetch   program: script") && plan.contains("cached  compiler: script"),
        "{plan}"
    );
    let again = colleague.imgbuild(&format!("make app {options} --json")).json();
    assert_eq!((&again["ran"], &again["images"]), (&json!([]), &made["images"]));
    let has_compiler =
        || colleague.sh("find store/v1/blobs -size +878k -size -900k").succeeds() != "";
    assert!(!has_compiler());

    colleague.layer("program", "build_needs = ['compiler']\nbuild.run = 'sha1sum /cc > /program'");
    let edited = colleague.imgbuild(&format!("make app {options} --json")).json();
    assert_eq!(edited["ran"], json!(["program: script", "finish", "spec: test 1"]));
    assert!(has_compiler());
}

#[test]
fn through_a_folder() {
    let cache = Project::empty();
    assert_shares(&format!("--cache {}", cache.root.display()), "");
}

#[test]
fn through_a_registry() {
    let registry = Registry::start();
    assert_shares(&format!("--cache {}", registry.docker("cache")), "");
}

#[test]
fn through_the_configured_registry_with_no_request_the_second_time() {
    let registry = Registry::start();
    let front = registry.watched();
    let (_first, colleague, _) =
        first_and_colleague("", &format!("registry = 'docker://{}/team'", front.address()));
    assert!(colleague.make().is_empty());
    let requests = front.requests().len();
    assert!(colleague.make().is_empty());
    assert_eq!(front.requests().len(), requests);
}

#[test]
fn a_damaged_cache_is_reported_and_the_build_goes_on() {
    let project = Project::new();
    project.spec("build.run = 'seq 99999 > /made'");
    let made = project.imgbuild("make app --cache cache --cache-write").succeeds();
    project.sh("rm -rf store; chmod u+w cache/v1/blobs/*; for blob in cache/v1/blobs/*; do printf damaged | dd of=$blob bs=1 seek=99 conv=notrunc; done").succeeds();
    let outcome = project.imgbuild("make app --cache cache").outcome();
    assert_eq!(
        (outcome.stdout, outcome.stderr.matches("warning: going on without a cache").count()),
        (made, 1)
    );
    project.imgbuild("make app --cache-write").fails(2, "no cache to write to");
}
