//! The scripts of the catalogue's sites. Their schedulers and runtimes are not here to run them.

use crate::harness::{Project, Run};

#[test]
fn the_script_for_each_site_matches_its_snapshot_and_passes_shellcheck() {
    let project = Project::new();
    project.spec("").imgbuild("make app --format oci,sif,sqsh").succeeds();
    for site in ["aurora", "aws-efa", "frontier", "lumi", "perlmutter"] {
        let job = |nodes| {
            format!(
                "job app --site {site} --nodes {nodes} -A abc123 --time 90min -- python train.py 'a b'"
            )
        };
        let script = project.imgbuild(&job(2)).succeeds();
        project.write("job.sh", &script).sh("shellcheck --severity warning job.sh").succeeds();
        let id = project.sh("jq -r .config.digest out/app.oci/blobs/sha256/$(jq -r '.manifests[0].digest[7:]' out/app.oci/index.json)").succeeds();
        let pin = &script.split_once("/jobs/").unwrap().1[..12];
        let shown = script
            .replace(pin, "PIN")
            .replace(&project.digest_of("out/app.sif"), "SUM")
            .replace(&project.digest_of("out/app.sqsh"), "SUM")
            .replace(env!("CARGO_BIN_EXE_imgbuild"), "/bin/imgbuild")
            .replace(project.root.to_str().unwrap(), "/project")
            .replace(id[7..].trim(), "ID")
            .replace(&id[7..19], "SHORT");
        insta::assert_snapshot!(site, shown);
        assert!(!project.imgbuild(&job(1)).succeeds().contains("more than one node"));
    }
    project.imgbuild("job app --site workstation").fails(2, "has no scheduler");
    project.imgbuild("job app").fails(2, "a job needs a site");
}

/// Prints what a rank is told, and its arguments.
const SHOW: &str =
    r#"--env "A=it's" -- sh -c 'echo $RANK $LOCAL_RANK $WORLD_SIZE $CC "$A" "$@"' - '$b  c'"#;

#[test]
fn the_scripts_for_pbs_and_pyxis_run_against_mocks() {
    let project = Project::with_app("");
    project.imgbuild("make app --format sqsh").succeeds();
    project.write("specs/sites/pbs.toml", "job.scheduler = 'pbs'").write("nodes", "a\nb\n");
    project.program("mpiexec", r#"PALS_RANKID=5 PALS_LOCAL_RANKID=2 exec "${@:5}""#);
    let script = format!(
        "imgbuild job app --site pbs --nodes 2 --tasks-per-node 3 {SHOW} > job.sh
        CC=craycc PBS_O_WORKDIR=$PWD PBS_NODEFILE=nodes PBS_JOBID=$$.server bash job.sh"
    );
    assert_eq!(project.sh(&script).succeeds(), "5 2 6 it's $b  c\n");

    project.program(
        "srun",
        r#"while [[ $1 == -* ]]; do shift; done; SLURM_PROCID=9 SLURM_LOCALID=1 exec "$@""#,
    );
    project.program("sbcast", r#"cp "$2" "$3""#);
    let script = format!(
        "sed 's|^disk=/tmp|disk=$PWD|' <(imgbuild job app --site aws-efa {SHOW}) > job.sh
        CC=craycc CUDA_VISIBLE_DEVICES=4,5 SLURM_NTASKS=16 SLURM_JOB_ID=1 bash job.sh"
    );
    assert_eq!(project.sh(&script).succeeds(), "9 1 16 it's $b  c\n");
}
