//! Tests `push` and `pull` with the real registry, and with other tools at its other end.

use crate::harness::peers::{self, APPTAINERS, apptainer};
use crate::harness::registry::{CONTAINERS, Registry};
use crate::harness::{Project, Run};

/// Returns a project with two variants, and a registry that has them as `team/app:v1`.
fn pushed() -> (Project, Registry) {
    let project = Project::new().with_two_variants();
    let registry = Registry::start();
    project.imgbuild(&format!("push app {}", registry.docker("team/app:v1"))).succeeds();
    (project, registry)
}

#[test]
fn pull_gives_the_very_bytes_that_make_wrote() {
    let (publisher, registry) = pushed();
    let user = Project::empty().with_unprivileged_user();
    let image = registry.docker("team/app:v1");
    user.imgbuild(&format!("pull {image} --gpu MI250X")).succeeds();
    assert_eq!(user.digest_of("app_v1-gfx90a.sif"), publisher.digest_of("out/app-gfx90a.sif"));
    user.imgbuild(&format!("pull {image}-sm_80")).succeeds();
    assert_eq!(user.digest_of("app_v1-sm_80.sif"), publisher.digest_of("out/app-sm_80.sif"));

    publisher.imgbuild("make app --format sqsh").succeeds();
    user.imgbuild(&format!("pull {image} --site perlmutter -o app.sqsh")).succeeds();
    assert_eq!(user.digest_of("app.sqsh"), publisher.digest_of("out/app-sm_80.sqsh"));
    assert_eq!(
        user.imgbuild(&format!("inspect {image} --gpu sm_80")).succeeds(),
        publisher.imgbuild("inspect app --gpu sm_80").succeeds()
    );
}

#[test]
fn only_changed_blobs_travel_in_either_direction() {
    let (publisher, registry) = pushed();
    let user = Project::empty();
    let proxy = registry.watched();
    let image = format!("docker://{}/team/app:v1", proxy.address());
    user.imgbuild(&format!("pull {image} --gpu sm_80 -o app.sif")).succeeds();
    assert_eq!(publisher.imgbuild(&format!("push app {image} --json")).json()["sent"], 0);

    publisher
        .write("specs/app.toml", publisher.read("specs/app.toml").replace("echo", "echo new"))
        .make();
    assert!(
        publisher.imgbuild(&format!("push app {image} --json")).json()["sent"].as_u64().unwrap()
            < 20_000
    );
    let before = proxy.requests().len();
    user.imgbuild(&format!("pull {image} --gpu sm_80 -o app.sif")).succeeds();
    // These are the config, and the blobs of the edited layer and of the finishing step.
    assert_eq!(
        proxy.requests()[before..]
            .iter()
            .filter(|request| request.path.contains("/blobs/"))
            .count(),
        3
    );
    assert_eq!(user.digest_of("app.sif"), publisher.digest_of("out/app-sm_80.sif"));
}

#[test]
fn the_variant_follows_the_gpu_or_the_choices_are_listed() {
    let (_publisher, registry) = pushed();
    let user = Project::empty();
    let pull = |options: &str| {
        user.imgbuild(&format!("pull {} {options} --json", registry.docker("team/app:v1")))
    };
    let with_gpu = |capability: &str| {
        user.write("bin/nvidia-smi", format!("#!/bin/sh\necho {capability}"))
            .chmod("bin/nvidia-smi", 0o755);
        pull("")
    };
    with_gpu("").fails(2, "choose with `--gpu` or `--site`: `gfx90a`, `sm_80`");
    with_gpu("9.0").fails(2, "no variant for this machine's `sm_90`");
    assert_eq!(with_gpu("8.6").json()["target"], "sm_80");
    assert_eq!(pull("--site frontier").json()["target"], "gfx90a");
    pull("--gpu gfx1100").fails(2, "no variant for `gfx1100`");
    pull("--site frontir").fails(2, "did you mean `frontier`?");
    user.imgbuild(&format!("pull {} --gpu gfx90a", registry.docker("team/app:v1-sm_80")))
        .fails(2, "no variant for");
    user.imgbuild(&format!("pull {}", registry.docker("team/app:v2")))
        .fails(1, "the registry has no");
}

#[test]
fn variants_can_be_pushed_one_at_a_time() {
    let publisher = Project::new().with_two_variants();
    let registry = Registry::start();
    let image = registry.docker("app");
    publisher
        .sh(&format!(
            "imgbuild push app {image} --gpu sm_80; imgbuild push out/app-gfx90a.sif {image}"
        ))
        .succeeds();
    let index = publisher.sh(&format!("skopeo inspect --raw --tls-verify=false {image}")).json();
    let entries = index["manifests"].as_array().unwrap();
    let targets: Vec<_> =
        entries.iter().map(|entry| &entry["annotations"]["imgbuild.target"]).collect();
    assert_eq!(targets, ["gfx90a", "sm_80"]);

    // Pushing a whole spec replaces the variants, and takes only the output that was made last.
    publisher.spec("gpus = ['gfx90a']").imgbuild("make app --format sif").succeeds();
    publisher.sh(&format!("imgbuild push app {image}; imgbuild pull {image} -o new.sif; cmp new.sif out/app-gfx90a.sif")).succeeds();
}

#[test]
fn a_configured_registry_serves_images_by_name() {
    let publisher = Project::new().with_two_variants();
    let user = Project::empty();
    let registry = Registry::start();
    user.imgbuild("pull app").fails(2, "set `registry`");
    publisher.configure("registry = 'shorthost/team'");
    publisher.imgbuild("make app --offline").fails(2, "a host's full name");
    for project in [&publisher, &user] {
        project.configure(&format!("registry = '{}/team'", registry.address));
    }
    publisher.imgbuild("push app").succeeds();
    user.imgbuild("pull app --site lumi").succeeds();
    assert_eq!(user.digest_of("app-gfx90a.sif"), publisher.digest_of("out/app-gfx90a.sif"));
}

#[test]
fn apptainer_takes_what_we_push_and_we_take_its_sif() {
    let (publisher, registry) = pushed();
    let oras = |name| format!("oras://{}/{name}", registry.address);
    publisher.imgbuild(&format!("push app {}", oras("sifs:v1"))).succeeds();
    for version in APPTAINERS {
        let pull = |name: &str, image: &str| {
            let sif = publisher.path(&format!("{name}-{version}.sif"));
            apptainer(version, &["pull", "--no-https", "--disable-cache"], &sif)
                .arg(image)
                .env("APPTAINER_USERNS", "1")
                .succeeds();
            sif
        };
        let converted = pull("docker", &registry.docker("team/app:v1-sm_80"));
        assert_eq!(
            apptainer(version, &["exec"], &converted).args(["cat", "/target"]).succeeds(),
            "sm_80\n"
        );
        pull("oras", &oras("sifs:v1-gfx90a"));
        assert_eq!(
            publisher.digest_of(&format!("oras-{version}.sif")),
            publisher.digest_of("out/app-gfx90a.sif")
        );

        apptainer(version, &["push", "--no-https", "--allow-unsigned"], &converted)
            .arg(oras("theirs:v1"))
            .succeeds();
        publisher.imgbuild(&format!("pull {} -o back.sif", oras("theirs:v1"))).succeeds();
        assert_eq!(
            publisher.digest_of("back.sif"),
            publisher.digest_of(&format!("docker-{version}.sif"))
        );
        publisher.sh("cp back.sif base.sif; imgbuild pull oci:base").fails(2, "another tool's SIF");
        assert_eq!(publisher.imgbuild("inspect back.sif --json").json()["target"], "sm_80");
    }
    publisher.imgbuild(&format!("pull {} --gpu sm_80 -o ours.sif", oras("sifs:v1"))).succeeds();
    assert_eq!(publisher.digest_of("ours.sif"), publisher.digest_of("out/app-sm_80.sif"));
}

#[test]
fn podman_buildah_and_skopeo_take_ours_and_we_take_theirs() {
    let (project, registry) = pushed();
    let at = &registry.address;
    project.write("extra", "from buildah\n").write("round.sh", format!("{CONTAINERS}
        podman $storage pull $flags {at}/team/app:v1-sm_80
        podman $storage push $flags --format v2s2 {at}/team/app:v1-sm_80 docker://{at}/podman
        container=$(buildah $storage from $flags --pull=never {at}/team/app:v1-sm_80)
        buildah $storage copy --quiet $container extra /extra
        buildah $storage commit $flags $container localhost/made
        buildah $storage push $flags --compression-format zstd localhost/made docker://{at}/buildah
        skopeo --insecure-policy copy --all --src-tls-verify=false --dest-tls-verify=false docker://{at}/team/app:v1 docker://{at}/skopeo"));
    project.as_root("round.sh").succeeds();
    for (name, file, content) in [
        ("podman", "target", "sm_80\n"),
        ("buildah", "extra", "from buildah\n"),
        ("skopeo", "target", "sm_80\n"),
    ] {
        project
            .sh(&format!(
                "IMGBUILD_STORE={name} imgbuild pull docker://{at}/{name} --gpu sm_80 -o {name}.sif"
            ))
            .succeeds();
        assert_eq!(
            peers::unsquashfs(&project.path(&format!("{name}.sif")), &["-cat"])
                .arg(file)
                .succeeds(),
            content
        );
    }
    assert_eq!(project.digest_of("skopeo.sif"), project.digest_of("out/app-sm_80.sif"));
}

#[test]
fn a_base_in_a_registry_is_locked_by_digest_and_asked_for_once() {
    let (publisher, registry) = pushed();
    let user = Project::empty();
    let proxy = registry.watched();
    let spec = format!(
        "base = 'docker://{}/team/app:v1'\ngpus = ['sm_80']\nbuild.run = 'cp /target /seen'",
        proxy.address()
    );
    user.write("specs/app.toml", spec).make();
    let seen = || user.imgbuild("shell app -- cat /seen").succeeds();
    let requests = proxy.requests().len();
    assert_eq!((user.make(), seen()), (vec![], "sm_80\n".into()));
    assert_eq!(proxy.requests().len(), requests);

    publisher
        .write("specs/app.toml", publisher.read("specs/app.toml").replace("echo", "echo new"))
        .make();
    publisher.imgbuild(&format!("push app {}", registry.docker("team/app:v1"))).succeeds();
    user.sh("rm -rf store").succeeds();
    assert_eq!(seen(), "sm_80\n");
    user.imgbuild("lock app --update base").succeeds();
    assert_eq!(seen(), "new sm_80\n");
}

#[test]
fn pull_replaces_an_image_and_nothing_else() {
    let project = Project::new();
    project
        .write("notes.txt", "precious")
        .imgbuild("pull oci:base -o notes.txt")
        .fails(2, "is in the way");
    assert_eq!(project.read("notes.txt"), "precious");
    project.sh("imgbuild pull oci:base; rm -r store; imgbuild pull base; imgbuild pull base -o images/; cmp base.sif images/base.sif").succeeds();
}
