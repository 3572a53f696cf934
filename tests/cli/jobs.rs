//! How many jobs a script is given.

use crate::harness::{Project, Run};

fn write_layer_that_records_jobs(project: &Project, name: &str, keys: &str) {
    project.layer(name, &format!("[build]\n{keys}\nrun = 'echo $JOBS $MAX_JOBS > /{name}'"));
}

#[test]
fn jobs_follow_the_memory_that_slurm_gives_and_long_work_is_announced() {
    let project = Project::new();
    write_layer_that_records_jobs(&project, "heavy", "memory_per_job = '500MB'\ncost = '21h'");
    project.spec("layers = ['heavy']");
    let output =
        project.imgbuild("make app --jobs 64").env("SLURM_MEM_PER_NODE", "1600").outcome().stderr;
    assert!(
        output.find("will take about 7 hours, with JOBS=3").unwrap()
            < output.find("start  heavy").unwrap()
    );
    assert_eq!(project.cat("heavy"), "3 3\n");
    assert!(!project.imgbuild("make app").outcome().stderr.contains("will take"));

    // One job is always tried.
    project
        .sh("rm -r store; SLURM_MEM_PER_CPU=100 SLURM_CPUS_ON_NODE=2 imgbuild make app --jobs 64")
        .succeeds();
    assert_eq!(project.cat("heavy"), "1 1\n");
    write_layer_that_records_jobs(&project, "heavy", "");
    project.sh("rm -r store; SLURM_CPUS_PER_TASK=1 imgbuild make app").succeeds();
    assert_eq!(project.cat("heavy"), "1 1\n");
}

#[test]
fn steps_that_run_together_share_the_jobs_and_one_alone_has_all() {
    let project = Project::new();
    for name in ["a", "b"] {
        project.layer(name, &format!("build.run = 'echo $JOBS > /{name}; sleep 1'"));
    }
    project
        .spec("layers = ['a', 'b']\nbuild.run = 'echo $JOBS > /last'")
        .imgbuild("make app --jobs 4")
        .succeeds();
    assert_eq!(["a", "b", "last"].map(|path| project.cat(path)), ["2\n", "2\n", "4\n"]);
}

#[test]
fn a_killed_compiler_is_reported_as_out_of_memory() {
    let project = Project::new();
    project.spec(
        "build.run = 'echo g++: fatal error: Killed signal terminated program cc1plus; exit 2'",
    );
    project.imgbuild("make app").fails(1, "out of memory; raise `memory_per_job`");
    project
        .spec("build = { memory_per_job = '3', run = 'true' }")
        .imgbuild("make app")
        .fails(2, "write `3GiB`");
}
