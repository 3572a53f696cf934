//! Building again elsewhere: from a bundle, and from what an image carries.

use crate::harness::registry::Registry;
use crate::harness::server::Server;
use crate::harness::{Project, Run, peers};

#[test]
fn a_bundle_is_all_that_an_offline_machine_needs() {
    let home = Project::new();
    let outside = Project::empty();
    let registry = Registry::start();
    let server = Server::from_folder(home.write("www/file", "url\n").path("www"));
    home.write("checkout/file", "folder\n")
        .write("layers/a/patch", "patch\n")
        .sh("ln -s a//b/./ checkout/link")
        .succeeds();
    let far = outside.write("far.txt", "far\n").path("far.txt");
    home.layer(
        "a",
        &format!(
            "vars.v = '1'
        sources = {{ a.url = '{}/file', b.path = '../checkout', c.path = 'a', d.path = '{}' }}
        build = {{ per_gpu = true, run = 'cat ?/[fp]* > /all; echo $v $GPU_TARGET >> /all' }}",
            server.url,
            far.display()
        ),
    );
    home.imgbuild(&format!("push oci:base {}", registry.docker("base"))).succeeds();

    for (base, options) in [
        ("oci:../base".into(), ""),
        (registry.docker("base"), "--gpu sm_80 --set v=2 --name other"),
    ] {
        home.write(
            "specs/app.toml",
            format!("base = '{base}'\nlayers = ['a']\ngpus = ['gfx90a', 'sm_80']"),
        );
        let made = home.imgbuild(&format!("make app {options}")).succeeds();
        let offline_machine = Project::empty().with_unprivileged_user();
        home.imgbuild(&format!(
            "bundle app {options} -o {}",
            offline_machine.path("app.bundle").display()
        ))
        .succeeds();
        let offline = "mkdir tool; tar -C tool -xf app.bundle imgbuild; unshare -Urn tool/imgbuild make app.bundle --offline";
        outside.sh("mv far.txt away").succeeds();
        assert_eq!(offline_machine.sh(offline).succeeds(), made);
        outside.sh("mv away far.txt").succeeds();
    }
}

#[test]
fn a_damaged_bundle_is_refused() {
    let home = Project::new();
    let offline_machine = Project::empty();
    home.spec("").imgbuild("bundle app").succeeds();
    let bundle = std::fs::read(home.path("app.bundle")).unwrap();
    offline_machine
        .write("cut.bundle", &bundle[..bundle.len() - 500_000])
        .imgbuild("make cut.bundle")
        .fails(2, "copy it again");
    home.write("notes", "precious").imgbuild("bundle app -o notes").fails(2, "is in the way");
}

#[test]
fn an_image_can_be_built_again_from_what_it_carries() {
    let home = Project::new();
    let registry = Registry::start();
    home.imgbuild(&format!("push oci:base {}", registry.docker("base"))).succeeds();
    home.write("layers/a/tool", "#!/bin/sh").chmod("layers/a/tool", 0o755);
    home.layer("a", "vars.v = '1'\nsources.s.path = 'a'\nbuild = { per_gpu = true, run = 'cp s/tool \"/$v-$GPU_TARGET\"' }");
    home.write(
        "specs/app.toml",
        format!("base = '{}'\nlayers = ['a']\ngpus = ['gfx90a', 'sm_80']", registry.docker("base")),
    );
    for options in ["", "--set 'v=it s' --name other"] {
        let made = home.imgbuild(&format!("make app {options} --json")).json()["images"][1].take();
        let sif = home.path(made["sif"]["path"].as_str().unwrap());
        let other_user = Project::empty();
        peers::unsquashfs(&sif, &["-d", "root"])
            .arg("usr/share/imgbuild")
            .current_dir(&other_user.root)
            .succeeds();
        let image = home.imgbuild(&format!("inspect {} --json", sif.display())).json();
        let arguments: Vec<String> =
            serde_json::from_str(image["labels"]["imgbuild.recipe"].as_str().unwrap()).unwrap();
        let mut again = other_user
            .sh("cd root/usr/share/imgbuild/recipe; imgbuild make \"$@\" --locked --json");
        assert_eq!(again.arg("sh").args(arguments).json()["images"][0], made);
    }
}

#[test]
fn a_checkout_is_not_carried_and_the_recipe_of_the_base_is_replaced() {
    let project = Project::new();
    project
        .write("code/private", "")
        .layer("old", "")
        .spec("layers = ['old']\nsources.code.path = '../code'\nbuild.run = 'touch /made'")
        .make();
    assert!(project.paths().iter().all(|path| !path.contains("private")));
    project.sh("rm -r base; mv out/app.oci base").succeeds();
    project.spec("").make();
    assert!(project.paths().iter().all(|path| !path.contains("old.toml")));
}
