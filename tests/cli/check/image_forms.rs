//! Whatever form an image has, the findings are the same.

use crate::harness::peers::{APPTAINERS, apptainer, unsquashfs};
use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

fn faulty() -> Project {
    let script = "lib ../libgone.so ''; lib opt/lib/libhere.so 'char large[400000] = {1};'
        program usr/bin/app 'int main() {}' ../libgone.so opt/lib/libhere.so
        mkdir etc many; touch etc/os-release; for name in $(seq 3000); do echo $name > many/$name; done";
    Project::new().with_root("env.LD_LIBRARY_PATH = ['/opt/lib']", script)
}

#[test]
fn every_form_of_an_image_gives_the_same_findings() {
    let project = faulty();
    let registry = Registry::start();
    let docker = registry.docker("app");
    let oras = format!("oras://{}/sif", registry.address);
    project.sh(&format!("imgbuild push app {docker}; imgbuild push app {oras}; imgbuild make app --no-check --format sqsh
        skopeo --insecure-policy copy --quiet oci:out/app.oci docker-archive:app.tar")).succeeds();
    apptainer(APPTAINERS[1], &["build", "--disable-cache"], &project.path("theirs.sif"))
        .arg(format!("oci:{}", project.path("out/app.oci").display()))
        .env("APPTAINER_USERNS", "1")
        .succeeds();
    unsquashfs(&project.path("theirs.sif"), &["-q", "-n", "-d", "folder"])
        .current_dir(&project.root)
        .succeeds();
    project.sh("mksquashfs folder xz.sqsh -quiet -comp xz -b 4k; mksquashfs folder zstd.sqsh -quiet -comp zstd -no-fragments -noI").succeeds();

    let with_layers =
        ["app", "out/app.oci", "out/app.sif", &docker, &oras, "docker-archive:app.tar"];
    for form in with_layers.into_iter().chain([
        "out/app.sqsh",
        "theirs.sif",
        "folder",
        "xz.sqsh",
        "zstd.sqsh",
    ]) {
        crate::harness::remove(&project.path("store"));
        assert_eq!(project.findings(form), ["error missing-library /usr/bin/app"], "{form}");
        if with_layers.contains(&form) {
            assert_eq!(project.check(form)["findings"][0]["layer"], "files: script", "{form}");
        }
    }
}

#[test]
fn an_edit_costs_no_new_scan_of_the_other_layers() {
    let project = faulty();
    let before = project.findings("app");
    project.write("specs/app.toml", project.read("specs/app.toml") + "\nbuild.run = 'touch /new'");
    project.imgbuild("make app --no-check").succeeds();
    // Each scan writes a file, and only the script and the finish step have new blobs.
    let scans = || project.sh("stat -c '%n %i %z' store/v1/indexes/*").succeeds();
    let earlier = scans();
    assert_eq!(project.findings("app"), before);
    assert_eq!(scans().lines().filter(|scan| !earlier.contains(scan)).count(), 2);
}

#[test]
fn what_is_damaged_gives_a_finding_or_an_error_and_never_a_crash() {
    let project = faulty();
    project.sh("head -c 3000 root/usr/bin/app > cut; echo text > notes").succeeds();
    assert_eq!(project.findings("./cut"), ["error damaged cut"]);
    project.imgbuild("check ./notes").fails(2, "it is no image");
    project.imgbuild("check ./nothing").fails(2, "there is no image at");

    let sif = std::fs::read(project.path("out/app.sif")).unwrap();
    project.write("cut.sif", &sif[..sif.len() / 2]).imgbuild("check cut.sif").fails(2, "cut short");
    let superblock = crate::harness::peers::partition_offset(&project.path("out/app.sif"));
    for at in (superblock..superblock + 96)
        .step_by(3)
        .chain((sif.len() - 30_000..sif.len()).step_by(1500))
    {
        let mut damaged = sif.clone();
        damaged[at] ^= 0xa5;
        let outcome = project
            .write("bad.sif", damaged)
            .sh("ulimit -v 4000000; timeout 60 imgbuild check bad.sif")
            .outcome();
        assert!([1, 2].contains(&outcome.status), "{at}: {}", outcome.stderr);
    }
}
