//! `check --site`, and a spec's `site`.

use crate::harness::{Project, Run};

const SITE: &str = "gpu = 'gfx90a'\nglibc = '2.17'\nmpi.libraries = ['libmpi.so.12']
    fabric = { libraries = ['libfabric.so.1'], plugin = 'librccl-net.so' }";

fn findings(script: &str) -> (Project, Vec<String>) {
    let project = Project::new().with_root("", script);
    project.write("specs/sites/ours.toml", SITE);
    let findings = project.findings("app --site ours");
    (project, findings)
}

#[test]
fn the_mpi_must_be_replaceable_by_the_host_mpi() {
    let (project, found) = findings(
        "lib opt/mpi/libmpi.so.12 ''
        program usr/bin/pinned 'main(){}' opt/mpi/libmpi.so.12 -Wl,-rpath,/opt/mpi,--disable-new-dtags
        program usr/bin/free 'main(){}' opt/mpi/libmpi.so.12 -Wl,-rpath,/opt/mpi,--enable-new-dtags",
    );
    assert_eq!(found, ["error host-library /usr/bin/pinned"]);
    assert!(project.findings("app").is_empty());

    project.write("specs/sites/ours.toml", SITE.replace("2.17", "2.99"));
    let output = project.imgbuild("check app --site ours").outcome().stdout;
    assert!(
        output.contains("error[host-glibc]") && output.contains("are built on 2.99"),
        "{output}"
    );
    let (_, found) = findings("lib usr/lib/libmpich.so.12 ''");
    assert_eq!(found, ["error host-mpi /usr/lib/libmpich.so.12"]);
}

#[test]
fn a_network_plugin_that_would_not_load_fails_the_check_and_the_build() {
    let with_rccl = |script: &str| findings(&format!("lib usr/lib/librccl.so.1 ''; {script}"));
    let shadowed = "note rocm-flag /usr/lib/librccl.so.1";
    let needing = |name| format!("lib ../{name} ''; lib usr/lib/librccl-net.so '' ../{name}");
    let (_, found) = with_rccl(&needing("libhwloc.so.15"));
    assert!(found.contains(&"error network-plugin /usr/lib/librccl-net.so".into()), "{found:?}");
    let (_, found) = with_rccl(&needing("libfabric.so.1"));
    assert!(found.iter().all(|finding| !finding.starts_with("error")), "{found:?}");

    let (project, found) = with_rccl("lib opt/plugin/librccl-net.so ''");
    assert_eq!(found, ["error network-plugin /usr/lib/librccl.so.1", shadowed]);
    project.imgbuild("make app --site ours").fails(1, "it lies in `/opt/plugin`");
    project.spec("layers = ['files']\nsite = 'ours'").imgbuild("make app").fails(1, "sockets");
    project.imgbuild("make app --gpu sm_80").succeeds();
}

#[test]
fn errors_in_a_profile_have_a_location() {
    let project = Project::new();
    project.spec("site = 'fronteir'").imgbuild("make app").fails(2, "did you mean `frontier`?");
    for (text, message) in [
        ("glibc = 'new'", "no version of glibc"),
        ("scratch = '/tmp/$(id)'", "what a shell would run"),
        ("fabric.env = { 'A B' = '1' }", "no variable's name"),
        ("runtime = 'aptainer'", "did you mean `apptainer`?"),
    ] {
        project.write("ours.toml", text);
        assert!(
            project
                .imgbuild("check base --site ours.toml")
                .fails(2, message)
                .contains("ours.toml:1")
        );
    }
}
