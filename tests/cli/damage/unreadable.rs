//! `check` reports each file that it cannot read, and keeps its other findings.

use super::Fault;
use crate::harness::{Project, Run};

#[test]
fn a_damaged_block_of_a_squashfs_is_not_read_as_an_empty_file() {
    let script = "lib usr/lib/libgone.so 'int f() {}'; program usr/bin/app 'int main() {}' usr/lib/libgone.so
        rm usr/lib/libgone.so; mkdir etc; seq 900000 > etc/ld.so.cache; touch etc/os-release";
    let project = Project::new().with_root("", script);
    project.sh("mksquashfs root root.sqsh -quiet -no-progress").succeeds();
    let missing = "error missing-library /usr/bin/app";
    assert_eq!(project.findings("root.sqsh"), [missing]);
    // The cache is the first file, and fills well over 500 kB.
    Fault::FlipBit.apply_at(&project.path("root.sqsh"), 500_000, 0);
    let mut findings = project.findings("root.sqsh");
    findings.sort();
    assert_eq!(findings, ["error damaged /etc/ld.so.cache", missing]);
}

#[test]
fn a_library_of_the_host_that_is_closed_is_named() {
    let user = Project::empty().with_unprivileged_user();
    user.sh("mkdir env lib; echo 'int f() {}' | gcc -shared -o lib/libclosed.so -xc -
        echo 'int main() {}' | gcc -o env/app -xc - -Llib -Wl,--no-as-needed,-rpath,$PWD/lib -lclosed
        chmod 0 lib/libclosed.so")
        .succeeds();
    assert_eq!(
        user.findings("env"),
        ["not-checked permissions lib/libclosed.so", "note missing-library env/app"]
    );
}

#[test]
fn a_mirror_setting_that_cannot_be_read_does_not_lead_to_the_public_repository() {
    let project = Project::new();
    project.write("condarc", "channel_alias: [").spec("conda = ['zlib']");
    project
        .imgbuild("lock app --offline")
        .env("MAMBARC", project.path("condarc"))
        .env_remove("CONDA_CHANNEL_ALIAS")
        .env_remove("MAMBA_CHANNEL_ALIAS")
        .fails(2, "/condarc`");
}
