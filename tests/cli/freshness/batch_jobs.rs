//! What a job runs, and what it leaves behind.

use crate::harness::slurm::Slurm;
use crate::harness::{Project, Run};

/// The names of the folders that hold the kernel caches of the site `ours`.
fn caches(project: &Project) -> String {
    project.sh("ls disk/imgbuild-*/group-*/caches").succeeds()
}

#[test]
fn a_job_in_slurms_queue_keeps_its_image_and_leaves_no_caches() {
    let project = Project::with_word("");
    let _slurm = Slurm::start_for(&project);
    let script =
        "imgbuild job app --site ours -- sh -c 'touch $TRITON_CACHE_DIR/a; cat /word' > job.sh
        sbatch --hold --parsable --output out.txt job.sh";
    let id = project.sh(script).succeeds();
    project.set_word("new").make();
    project.imgbuild("job app --site ours").succeeds();
    project.write("last.sh", "#!/bin/sh\n");
    let id = id.trim();
    let release =
        format!("scontrol release {id}; sbatch --wait --dependency afterany:{id} last.sh");
    project.sh(&release).succeeds();
    assert_eq!(project.read("out.txt"), "old\n");
    assert_eq!(caches(&project), "");
}

#[test]
fn a_pin_of_any_format_outlasts_a_build_and_goes_after_a_month() {
    let project = Project::with_word("");
    let pinned = |runtime: &str| {
        let script = project
            .imgbuild(&format!("job app --site ours --runtime {runtime} -- true"))
            .succeeds();
        let line = script.lines().find(|line| line.contains("/.imgbuild/jobs/")).unwrap();
        line.split_once('=').unwrap().1.to_owned()
    };
    let [sif, layout, squashfs] = ["apptainer", "podman", "pyxis"].map(pinned);
    assert_eq!(pinned("apptainer"), sif);
    project.set_word("new").imgbuild("make app --format oci,sif,sqsh").succeeds();
    assert_eq!(project.sh(&format!("unsquashfs -cat {squashfs} word")).succeeds(), "old\n");
    project.sh(&format!("imgbuild pull {layout} -o again.sif; cmp again.sif {sif}")).succeeds();
    assert_eq!(project.word_in(&sif), "old");

    project.sh(&format!("touch -d '31 days ago' $(dirname {sif})")).succeeds();
    project.make();
    assert!(!project.path(&sif).exists() && project.path(&squashfs).exists());
}

#[test]
fn tidying_the_nodes_leaves_a_jobs_exit_status_as_it_is() {
    let project = Project::with_word("");
    project.program("sbcast", "true");
    project.program("srun", r#"case "$*" in *" rm "*) exit 9;; *" run "*) exit $STATUS;; esac"#);
    project.imgbuild("job app --site ours > job.sh").succeeds();
    let status = |of_task: &str| project.sh("bash job.sh").env("STATUS", of_task).outcome().status;
    assert_eq!(["0", "3"].map(status), [0, 3]);
}

#[test]
fn a_job_stops_if_an_image_that_could_not_be_pinned_has_changed() {
    let project = Project::with_word("").with_unprivileged_user();
    project.program("srun", "true").program("sbcast", "true");
    for (image, runtime) in [("app.sif", "apptainer"), ("app.oci", "podman")] {
        let job = format!("imgbuild job shared/{image} --site ours --runtime {runtime}");
        let script = format!(
            "imgbuild make app; rm -rf shared; mkdir shared; cp -r out/{image} shared; chmod -w shared
            {job} > job.sh; bash job.sh; chmod +w shared
            imgbuild make app --set x=1 --name app; rm -rf shared/*; cp -r out/{image} shared"
        );
        project.sh(&script).succeeds();
        project
            .sh("bash job.sh")
            .fails(1, "is no longer the image that this script was written for");
    }
}

#[test]
fn in_a_batch_job_or_under_mpirun_run_builds_nothing_and_reads_no_recipe() {
    let project = Project::with_word("");
    let run = "imgbuild run app --site ours";
    project.sh(&format!("SLURM_JOB_ID=7 {run}")).fails(2, "run `imgbuild make app` first");
    project.make();
    project.write("layers/word.toml", "broken =").write("specs/app.toml", "broken =");
    let ranks = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_RANK";
    let record = project.sh("cat out/.imgbuild/app.json").json();
    let made_on = &record["files"][1]["written_at"].as_str().unwrap()[..10];
    for launcher in ["SLURM_JOB_ID=7", "PBS_JOBID=7.server", "PMI_RANK=0", &format!("{ranks}=0")] {
        let script = format!("IMGBUILD_STORE=/dev/null/store {launcher} {run} --dry-run");
        project.sh(&script).fails(0, &format!("Using out/app.sif, made on {made_on} at "));
    }
    let outcome = project.sh(&format!("{ranks}=1 {run} -- cat /word")).outcome();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("old\n", ""));

    // Someone at a terminal in an interactive job is not waiting in a queue.
    project.spec("layers = ['word']").set_word("new");
    project.sh(&format!("SLURM_JOB_ID=7 script -qec '{run} --dry-run' /dev/null")).succeeds();
    assert_eq!(project.cat("word"), "new\n");
}

#[test]
fn the_caches_of_an_ended_job_go_and_those_in_use_stay() {
    let project = Project::with_word("");
    project.make();
    let run = "imgbuild run app --site ours --dry-run";
    let [ended, running, elsewhere] =
        ["ended", "running", "elsewhere"].map(|name| format!("{name}{}", std::process::id()));
    let mut job = std::process::Command::new("cat");
    let mut job =
        job.env("SLURM_JOB_ID", &running).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let script = format!(
        "SLURM_JOB_ID={elsewhere} {run}; cd disk/imgbuild-*/group-*/caches
        touch job-{elsewhere}/@another-node; mkdir image-idle; touch -d '31 days ago' image-idle; cd -
        for job in {running} {ended} last; do SLURM_JOB_ID=$job {run}; done"
    );
    project.sh(&script).succeeds();
    drop(job.stdin.take());
    job.wait().unwrap();
    assert_eq!(caches(&project), format!("job-{elsewhere}\njob-last\njob-{running}\n"));
}
