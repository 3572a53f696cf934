//! What `diff` shows of two images, in whichever form they come.

use crate::harness::{Project, Run};

fn two_images() -> Project {
    let project = Project::new();
    for (name, version, more) in
        [("old", 1, "touch gone; mkdir kind"), ("new", 2, "seq 9999 > added; touch kind")]
    {
        project.spec(&format!("env.V = '{version}'\nbuild.run = '''
            cd /opt; mkdir -p conda-meta site-packages/my_wheel-{version}.0.dist-info; touch conda-meta/lib-z-1.3-h{version}.json
            echo {version} > content; seq 99999 > same; ln -s {version} link; touch mode; chmod 64{version} mode; {more}'''"));
        project.imgbuild(&format!("make app --name {name}")).succeeds();
    }
    project
}

#[test]
fn packages_settings_files_and_sizes_are_shown() {
    let project = two_images();
    let output = project.imgbuild("diff old new").succeeds();
    // The recipes and the sizes follow the machine's busybox.
    let stable: Vec<_> = output
        .lines()
        .filter(|line| !line.contains("share/imgbuild"))
        .take_while(|line| !line.contains(" differ"))
        .collect();
    insta::assert_snapshot!(stable.join("\n"));

    let json = project.imgbuild("diff old new --json").json();
    let size = |side: &str| json[side]["unpacked"].as_i64().unwrap();
    let growths = json["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| file["to_size"].as_i64().unwrap() - file["from_size"].as_i64().unwrap());
    assert_eq!(growths.sum::<i64>(), size("to") - size("from"));
}

#[test]
fn every_form_gives_the_same_files() {
    let project = two_images();
    let files = |images: &str| {
        let mut files = project.imgbuild(&format!("diff {images} --json")).json()["files"].take();
        files
            .as_array_mut()
            .unwrap()
            .retain(|file| file["path"].as_str().unwrap().starts_with("/opt"));
        files
    };
    let expected = files("old new");
    project
        .sh("rm -rf store; skopeo --insecure-policy copy oci:out/old.oci docker-archive:old.tar")
        .succeeds();
    for images in
        ["out/old.sif out/new.sif", "out/old.oci out/new.sif", "docker-archive:old.tar new"]
    {
        assert_eq!(files(images), expected, "{images}");
    }
    project.imgbuild("diff --exit-code old docker-archive:old.tar").succeeds();
    project.imgbuild("diff --exit-code old new").fails(1, "");
    project.imgbuild("diff --exit-code old old --gpu sm_80").succeeds();
    project
        .sh("cp -r out/old.oci user.oci; umoci config --image user.oci:latest --config.user 7")
        .succeeds();
    project.imgbuild("diff --exit-code old user.oci").fails(1, "");
    project.imgbuild("diff /bin/sh /bin/cat").fails(2, "it is no image");
    project.imgbuild("diff old missing.sif").fails(2, "there is no image");
}
