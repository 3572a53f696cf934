//! What `doctor` finds, and the profile that it writes.

use crate::harness::peers::APPTAINERS;
use crate::harness::{Project, Run};

/// The names of the problems that `doctor` finds, and the exit status.
fn problems(project: &Project, script: &str) -> (Vec<String>, i32) {
    let outcome = project.sh(&format!("{script} --json")).outcome();
    let json: serde_json::Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    let problems =
        json["symptoms"].as_array().unwrap().iter().filter(|symptom| symptom["remedy"].is_string());
    let names = problems.map(|symptom| symptom["name"].as_str().unwrap().to_owned());
    // Free space and FUSE depend on the machine that runs the tests.
    (names.filter(|name| !name.ends_with("room") && name != "FUSE").collect(), outcome.status)
}

fn with_runtime_and_gpus() -> Project {
    let project = Project::new().with_apptainer(APPTAINERS[0]);
    project.program("nvidia-smi", "echo 8.0; echo 8.0");
    project
}

#[test]
fn each_missing_feature_is_found_by_trying_it() {
    let project = with_runtime_and_gpus();
    assert_eq!(problems(&project, "imgbuild doctor"), (vec![], 0));
    let limited = "unshare -Ur sh -ec 'echo 0 > /proc/sys/user/max_user_namespaces; \"$@\"' - imgbuild doctor";
    assert_eq!(
        problems(&project, &format!("rm -r scratch; {limited}")),
        (vec!["namespaces".into(), "overlay".into()], 1)
    );
    let script = "mkdir low up work; unshare -Urm sh -ec '
        mount -t overlay -o lowerdir=low,upperdir=up,workdir=work,userxattr none scratch; \"$@\"' - imgbuild doctor";
    assert_eq!(problems(&project, script), (vec!["overlay".into()], 0));
    assert_eq!(
        problems(&project, "IMGBUILD_STORE=/dev/null/store imgbuild doctor"),
        (vec!["store".into()], 1)
    );
    let without_fuse = "touch file; unshare -Urm sh -ec '
        [ ! -e /dev/fuse ] || mount -o bind,ro file /dev/fuse; imgbuild doctor'";
    assert!(project.sh(without_fuse).succeeds().contains("--unsquash"));
    let output = project.imgbuild("doctor --site frontier").succeeds();
    assert!(
        output.contains("libmpi_gtl_hsa.so.0") && output.contains("module load cpe/24.11"),
        "{output}"
    );
}

#[test]
fn a_written_profile_is_a_site_and_replaces_nothing() {
    let project = with_runtime_and_gpus();
    let mpich = crate::harness::peers::installed("mpich").with_file_name("lib");
    project
        .imgbuild("doctor --write-site ours")
        .env("LD_LIBRARY_PATH", mpich)
        .envs([("LOADEDMODULES", "gcc/13:mpi"), ("SLURM_JOB_ID", "1")])
        .succeeds();
    let profile: toml::Table = project.read("specs/sites/ours.toml").parse().unwrap();
    let fields = ["gpu", "gpus_per_node", "runtime", "modules"].map(|key| profile[key].to_string());
    assert_eq!(fields, [r#""sm_80""#, "2", r#""apptainer""#, r#"["gcc/13", "mpi"]"#]);
    assert_eq!(profile["mpi"]["libraries"][0].as_str(), Some("libmpi.so.12"));
    project.imgbuild("doctor --write-site ours").fails(2, "is there already");

    assert_eq!(project.imgbuild("init --site frontier").succeeds(), "specs/sites/frontier.toml\n");

    project.spec("").make();
    project.configure("site = 'ours'");
    assert!(project.imgbuild("job app --nodes 2").succeeds().contains("#SBATCH --gpus-per-node=2"));
}
