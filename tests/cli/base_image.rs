//! A local OCI image as the base.

use serde_json::json;

use crate::harness::{Project, Run, peers};

fn digests(project: &Project, image: &str) -> Vec<serde_json::Value> {
    let image = project.imgbuild(&format!("inspect {image} --json")).json();
    image["layers"].as_array().unwrap().iter().map(|layer| layer["digest"].clone()).collect()
}

#[test]
fn a_foreign_base_keeps_its_blobs_its_config_and_its_deletions() {
    let project = Project::new();
    project.sh("mkdir more; echo 1 > more/file; ln more/file more/hard
        umoci insert --rootless --image base:latest more /opt
        umoci insert --rootless --image base:latest --whiteout /bin/vi
        umoci config --image base:latest --config.env PATH=/opt:/bin --config.env FROM=base --config.cmd ls --config.label a=b").succeeds();
    project.spec("env.PATH = ['/mine']\nbuild.run = 'test ! -e /bin/vi; echo $FROM $PATH > /seen; rm /opt/file'").make();

    assert_eq!(project.cat("seen"), "base /mine:/opt:/bin\n");
    assert!(digests(&project, "app").starts_with(&digests(&project, "oci:base")));
    let image = project.imgbuild("inspect app --json").json();
    assert_eq!((&image["cmd"], &image["labels"]["a"]), (&json!(["ls"]), &json!("b")));
    peers::assert_same_tree(&project.path("out/app.oci"), &project.path("out/app.sif"));
}

#[test]
fn our_own_image_can_be_a_base_in_another_store() {
    let project = Project::new();
    project.spec("build.run = 'touch /first'").make();
    project
        .write("specs/next.toml", "base = 'oci:../out/app.oci'\nbuild.run = 'cp /first /second'");
    project.sh("IMGBUILD_STORE=other imgbuild make next").succeeds();
    assert!(digests(&project, "next").starts_with(&digests(&project, "app")));
    peers::assert_same_tree(&project.path("out/next.oci"), &project.path("out/next.sif"));
}

#[test]
fn a_layout_with_several_images_needs_a_tag() {
    let project = Project::new();
    project.sh("umoci config --image base:latest --tag other --config.env WHICH=other").succeeds();
    project.spec("").imgbuild("make app").fails(2, "the tags are");
    project.write("specs/app.toml", "base = 'oci:../base:other'").make();
    assert_eq!(project.imgbuild("inspect app --json").json()["env"]["WHICH"], "other");
}

#[test]
fn a_blob_that_does_not_match_its_digest_never_enters_the_store() {
    let project = Project::new();
    project
        .sh("cd base/blobs/sha256; printf damaged | dd of=$(ls -S | head -1) bs=1 seek=999 conv=notrunc")
        .succeeds();
    project.spec("").imgbuild("make app").fails(1, "does not match its digest");
    assert_eq!(project.sh("find store/v1/blobs -type f -size +4k").succeeds(), "");
}
