//! Pushes that overlap lose no variant and no signature.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use bstr::ByteSlice;

use super::{MAKE_KEYS, refusal, written_reference};
use crate::harness::registry::Registry;
use crate::harness::server::{Request, Server, response};
use crate::harness::{Outcome, Project, Run};

const TARGETS: [&str; 4] = ["gfx90a:xnack-", "gfx942", "sm_80", "sm_90"];

fn with_four_variants() -> Project {
    let project = Project::new();
    project.spec(&format!("gpus = {TARGETS:?}")).imgbuild("make app --format oci").succeeds();
    project
}

fn listed_targets(project: &Project, image: &str) -> Vec<String> {
    let index = project.sh(&format!("skopeo inspect --raw --tls-verify=false {image}")).json();
    let entries = index["manifests"].as_array().unwrap().iter();
    entries.map(|entry| entry["annotations"]["imgbuild.target"].as_str().unwrap().into()).collect()
}

/// Holds back the first write to a tag that `is_held` accepts, until `rival` has run to its end.
fn overtaken_by(
    registry: &Registry,
    is_held: fn(&str) -> bool,
    rival: Command,
    lists_tags: bool,
) -> Server {
    let rival = Mutex::new(Some(rival));
    registry.behind(move |request, forward| {
        if !lists_tags && request.path.contains("/tags/list") {
            return refusal(403, "DENIED", "not for this role", "");
        }
        if written_reference(request).is_some_and(is_held)
            && let Some(mut rival) = rival.lock().unwrap().take()
        {
            rival.succeeds();
        }
        forward()
    })
}

#[test]
fn four_pushes_at_once_leave_every_variant() {
    let project = with_four_variants();
    let registry = Registry::start();
    for round in 0..20 {
        // Every fifth round also races for the blobs, in a new repository.
        let image = registry.docker(&format!("app{}:{round}", round / 5));
        let pushes = TARGETS.map(|target| {
            let mut push = project.imgbuild(&format!("push app {image} --gpu {target}"));
            push.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        });
        for outcome in pushes.map(|push| Outcome::from(push.wait_with_output().unwrap())) {
            assert_eq!(outcome.status, 0, "round {round}: {}", outcome.stderr);
        }
        assert_eq!(listed_targets(&project, &image), TARGETS, "round {round}");
        let target = TARGETS[round % TARGETS.len()];
        let pull = format!("pull {image} --gpu {target} -o app.sif --json");
        assert_eq!(project.imgbuild(&pull).json()["target"], target);
    }
}

#[test]
fn a_manifest_is_sent_again_if_another_push_hides_its_blob_for_a_moment() {
    let registry = Registry::start();
    let written = Mutex::new(BTreeSet::new());
    let proxy = registry.behind(move |request, forward| match written_reference(request) {
        Some(reference) if written.lock().unwrap().insert(reference.to_owned()) => {
            refusal(400, "MANIFEST_BLOB_UNKNOWN", "blob unknown to registry", "")
        }
        _ => forward(),
    });
    let script = format!(
        "imgbuild make app --format oci; imgbuild push app docker://{}/app",
        proxy.address()
    );
    let outcome = Project::new().spec("").sh(&script).outcome();
    assert!(
        outcome.status == 0 && !outcome.stderr.contains("bill of materials"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_late_write_keeps_the_variants_of_a_whole_spec() {
    let project = with_four_variants();
    let other = Project::new();
    other.spec("gpus = ['gfx942', 'sm_90']").imgbuild("make app --format oci").succeeds();
    let registry = Registry::start();
    let image = registry.docker("app:v");
    let proxy = overtaken_by(
        &registry,
        |tag| tag == "v",
        other.imgbuild(&format!("push app {image}")),
        true,
    );
    project
        .imgbuild(&format!("push app docker://{}/app:v --gpu sm_80", proxy.address()))
        .succeeds();
    assert_eq!(listed_targets(&project, &image), ["gfx942", "sm_80", "sm_90"]);
}

#[test]
fn of_two_pushes_for_one_target_the_loser_fails() {
    let [loser, winner] = ["A", "B"].map(|value| {
        let project = Project::new();
        project.spec(&format!("gpus = ['sm_80']\nenv.WHO = '{value}'")).make();
        project
    });
    let registry = Registry::start();
    let image = registry.docker("app:v");
    let rival = winner.imgbuild(&format!("push app {image} --gpu sm_80"));
    let proxy = overtaken_by(&registry, |tag| tag == "v", rival, true);
    loser
        .imgbuild(&format!("push app docker://{}/app:v --gpu sm_80", proxy.address()))
        .fails(1, "another push has replaced `v-sm_80`");
    winner
        .sh(&format!("imgbuild pull {image} -o pulled.sif; cmp pulled.sif out/app-sm_80.sif"))
        .succeeds();
}

#[test]
fn a_late_write_of_the_index_loses_nothing_and_revives_nothing() {
    let project = with_four_variants();
    let registry = Registry::start();
    for (name, other, lists_tags) in [("listed", TARGETS[0], true), ("unlisted", TARGETS[1], false)]
    {
        let image = registry.docker(&format!("{name}:v"));
        let rival = project.imgbuild(&format!("push app {image} --gpu {other}"));
        let proxy = overtaken_by(&registry, |tag| tag == "v", rival, lists_tags);
        project
            .imgbuild(&format!("push app docker://{}/{name}:v --gpu sm_80", proxy.address()))
            .succeeds();
        assert_eq!(listed_targets(&project, &image), [other, "sm_80"]);
    }

    // The tags of the variants that a whole spec has replaced are still there.
    let image = registry.docker("listed:v");
    let fewer = Project::new();
    fewer
        .spec("gpus = ['gfx942']")
        .sh(&format!("imgbuild make app --format oci; imgbuild push app {image}"))
        .succeeds();
    project.imgbuild(&format!("push app {image} --gpu sm_90")).succeeds();
    assert_eq!(listed_targets(&project, &image), ["gfx942", "sm_90"]);
}

#[test]
fn a_late_write_of_the_referrers_loses_no_signature() {
    let project = Project::new();
    let registry = Registry::start();
    let image = registry.docker("app");
    project.sh(MAKE_KEYS).succeeds();
    let rival = project.imgbuild(&format!("push oci:base {image} --key one"));
    let proxy = overtaken_by(
        &registry,
        |tag| tag.starts_with("sha256-") && !tag.contains('.'),
        rival,
        true,
    );
    project
        .imgbuild(&format!("push oci:base docker://{}/app --key two", proxy.address()))
        .succeeds();
    project
        .sh(&format!("for key in one two; do imgbuild pull {image} --key $key.pub; done"))
        .succeeds();
}

#[test]
fn an_index_that_cannot_be_read_is_reported_and_kept() {
    type Fault = fn(&Request) -> Option<Vec<u8>>;
    let faults: [(Fault, &str); 4] = [
        (
            |request| request.path.ends_with("/latest").then(|| response(200, &[], b"<html>")),
            "cannot read which variants",
        ),
        (
            |request| request.path.ends_with("/latest").then(|| refusal(403, "DENIED", "no", "")),
            "403",
        ),
        (
            |request| {
                request
                    .path
                    .contains("/manifests/sha256-")
                    .then(|| response(503, &[("Retry-After", "0")], b""))
            },
            "503",
        ),
        // The signatures cannot be listed, which does not mean that there are none.
        (
            |request| match &request.path {
                path if path.contains("/referrers/") => Some(refusal(403, "DENIED", "no list", "")),
                path => path.contains("/manifests/sha256-").then(|| response(404, &[], b"")),
            },
            "no list",
        ),
    ];
    let project = Project::new();
    project.spec("gpus = ['gfx90a', 'sm_80']").imgbuild("make app --format oci").succeeds();
    let registry = Registry::start();
    let image = registry.docker("app");
    project.sh(&format!("{MAKE_KEYS}; imgbuild push app {image} --gpu sm_80 --key one")).succeeds();
    for (fault, message) in faults {
        let proxy = registry.behind(move |request, forward| {
            // With this header, the new variant's own signature needs no list.
            let forward = || forward().replacen("\r\n", "\r\nOCI-Subject: listed\r\n", 1);
            fault(request).filter(|_| request.method == "GET").unwrap_or_else(forward)
        });
        let push = format!("push app docker://{}/app --gpu gfx90a --key one", proxy.address());
        project.imgbuild(&push).fails(1, message);
        assert_eq!(listed_targets(&project, &image), ["sm_80"]);
    }
}
