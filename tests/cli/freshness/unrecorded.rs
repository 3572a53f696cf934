//! Images with no record: imgbuild 0.1 wrote none, and `scp out/*.sif` copies none.

use crate::harness::registry::Registry;
use crate::harness::{Project, Run};

#[test]
fn an_image_with_no_record_is_found_by_its_labels_and_never_counts_as_fresh() {
    let project = Project::with_word("gpus = ['gfx90a', 'sm_80']");
    let registry = Registry::start();
    project.sh("imgbuild make app --set x=1 --name app; rm -r out/.imgbuild").succeeds();
    // Its name promises a variant that it is not.
    project.set_word("new").sh("cp out/app-sm_80.sif out/app-sm_86.sif").succeeds();

    assert_eq!(project.imgbuild("inspect app --gpu sm_80 --json").json()["target"], "sm_80");
    project.imgbuild("inspect app --gpu sm_86").fails(2, "has no record of `app-sm_86.sif`");
    project
        .imgbuild(&format!("push app {}", registry.docker("app")))
        .fails(2, "run `imgbuild make app --set x=1 --name app` first");

    // A job finds the other variant even after one has been made again.
    assert_eq!(project.word_in("app --gpu gfx90a"), "new1");
    let in_job = "SLURM_JOB_ID=1 imgbuild run app --site ours --gpu sm_86 --dry-run";
    project.sh(in_job).fails(0, "Using out/app-sm_80.sif, written on");
}

#[test]
fn an_image_with_no_spec_runs_as_it_is() {
    let project = Project::with_word("");
    project.make();
    // `gpu-hello` is a spec of the catalogue, which is not to be built here.
    project.imgbuild("pull out/app.oci -o out/gpu-hello.sif").succeeds();
    project.imgbuild("run gpu-hello --dry-run").fails(0, "Using out/gpu-hello.sif, pulled on");
    project.write("out/.imgbuild/gpu-hello.json", "{");
    project.imgbuild("run gpu-hello --dry-run").fails(0, "gpu-hello.json` is damaged");
    project.sh("rm -r out/.imgbuild").succeeds();
    project
        .imgbuild("run gpu-hello --dry-run")
        .fails(0, "cannot tell whether `gpu-hello` is up to date");
    assert_eq!(project.digest_of("out/gpu-hello.sif"), project.digest_of("out/app.sif"));
}
