//! Both versions of Apptainer run what imgbuild writes.

use crate::harness::peers::{APPTAINERS, apptainer};
use crate::harness::{Project, Run};

const AWKWARD: &str = "$HOME `id` $(id) \"a\" 'b' \\n * ; é\nnext";

#[test]
fn values_and_arguments_arrive_byte_for_byte() {
    let project = Project::new();
    let text = serde_json::to_string(AWKWARD).unwrap();
    project
        .spec(&format!(
            "env.V = {text}\nentrypoint = ['printf', '[%s]', {text}]\ncmd = ['default', '']"
        ))
        .make();
    let sif = project.path("out/app.sif");
    for version in APPTAINERS {
        assert_eq!(
            apptainer(version, &["exec"], &sif).args(["sh", "-c", "printf %s \"$V\""]).succeeds(),
            AWKWARD
        );
        assert_eq!(
            apptainer(version, &["run"], &sif).succeeds(),
            format!("[{AWKWARD}][default][]")
        );
        assert_eq!(
            apptainer(version, &["run"], &sif).arg(AWKWARD).succeeds(),
            format!("[{AWKWARD}][{AWKWARD}]")
        );
        let overridden = apptainer(version, &["exec", "--env", "V=mine"], &sif)
            .args(["sh", "-c", "echo $V"])
            .succeeds();
        assert_eq!(overridden, "mine\n");
    }
}

#[test]
fn apptainer_test_runs_the_tests_of_the_image_and_can_fail() {
    let project = Project::new();
    project.spec("vars.v = \"it's\"\n[[test]]\nrun = 'touch file; echo \"$v\"'\n[[test]]\nrun = 'test -z \"$BREAK\"; echo fine'").make();
    let sif = project.path("out/app.sif");
    for version in APPTAINERS {
        assert_eq!(
            apptainer(version, &["test"], &sif).succeeds(),
            "it's\nok: spec: test 1\nfine\nok: spec: test 2\n"
        );
        let broken = apptainer(version, &["test", "--env", "BREAK=1"], &sif).outcome();
        assert!(broken.status == 1 && broken.stdout.contains("FAILED: spec: test 2"));
    }
}

#[test]
fn apptainer_inspects_it_and_finds_every_file_of_a_large_folder() {
    let project = Project::new();
    let many = "build.run = 'cd /opt; seq 3000 | sed s/^/a-long-name-/ | xargs touch'";
    project.spec(&format!("description = 'About'\nlabels.team = 'ours'\n{many}")).make();
    let sif = project.path("out/app.sif");
    for version in APPTAINERS {
        let inspected = apptainer(version, &["inspect", "--json"], &sif).json();
        assert_eq!(inspected["data"]["attributes"]["labels"]["team"], "ours");
        assert_eq!(apptainer(version, &["inspect", "--helpfile"], &sif).succeeds().trim(), "About");
        assert!(
            apptainer(version, &["sif", "list"], &sif)
                .succeeds()
                .contains("FS (Squashfs/*System/amd64)")
        );
        let look_up = "cd /opt; seq 3000 | sed s/^/a-long-name-/ | xargs ls | wc -l";
        assert_eq!(
            apptainer(version, &["exec"], &sif).args(["sh", "-c", look_up]).succeeds(),
            "3000\n"
        );
    }
}

#[test]
fn inspect_says_the_same_of_both_formats_and_knows_a_short_file() {
    let project = Project::new();
    project.spec("workdir = '/opt'").make();
    assert_eq!(
        project.imgbuild("inspect out/app.sif").succeeds(),
        project.imgbuild("inspect oci:out/app.oci").succeeds()
    );
    let size = project.path("out/app.sif").metadata().unwrap().len();
    project.sh("head -c 100000 out/app.sif > short.sif").succeeds();
    project.imgbuild("inspect short.sif").fails(2, &format!("100000 of {size} bytes"));
}
