//! Ranks under the real Slurm.

use std::collections::BTreeSet;

use super::words::assert_words_arrive;
use crate::harness::peers::installed;
use crate::harness::slurm::Slurm;
use crate::harness::{Project, Run};

const SUBMIT: &str = "> job.sh; sbatch --wait --quiet --output out.txt job.sh || { cat out.txt >&2; exit 1; }; cat out.txt";

fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    lines
}

#[test]
fn a_written_script_sums_over_two_nodes_with_the_host_s_mpich() {
    let project = Project::with_python();
    let _slurm = Slurm::start_for(&project);
    let mpich = installed("mpich").with_file_name("lib");
    project.write(
        "specs/sites/ours.toml",
        format!(
            "scratch = '$PWD/disk'\nlibrary_path = ['{}']
        mpi.libraries = ['libmpi.so.12', 'libmpifort.so.12']\nfabric.env.FI_TUNED = 'yes'
        job = {{ scheduler = 'slurm', cpus_per_node = 2 }}",
            mpich.display()
        ),
    );
    project.write("disk/other", "").write("sum.py", "import os\nfrom mpi4py import MPI
[loaded] = {line.split()[-1] for line in open('/proc/self/maps') if 'libmpi.so' in line}
total, version = MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 20), MPI.Get_library_version().split()[2]
os.write(1, f\"{os.environ['RANK']} {total} {version} {loaded} {os.environ.get('FI_TUNED')}\\n\".encode())");
    let job = |options| {
        project.sh(&format!("imgbuild job python.sif --site ours --time 5min {options} -- python sum.py {SUBMIT}")).succeeds()
    };
    let line = |rank, fabric| format!("{rank} 41 4.1.2 /.imgbuild/lib/libmpi.so.12 {fabric}");
    assert_eq!(sorted(&job("--nodes 2")), [line(0, "yes"), line(1, "yes")]);
    assert_eq!(
        sorted(&job("--nodes 2 --option=--export=ALL,FI_TUNED=")),
        [line(0, "None"), line(1, "None")]
    );
    assert_eq!(sorted(&job("--tasks-per-node 2")), [line(0, "None"), line(1, "None")]);
    assert_eq!(project.sh("ls disk/*.sif").outcome().status, 2);
    assert!(
        project
            .imgbuild("run python.sif -- python sum.py")
            .outcome()
            .stderr
            .contains("KeyError: 'RANK'")
    );
    let own = project.sh("srun --ntasks 2 imgbuild run python.sif -- python sum.py").succeeds();
    assert!(own.contains("1 41 3.4.3 /opt/mpich/lib/"), "{own}");
}

#[test]
fn the_local_rank_is_a_gpu_that_the_task_can_see() {
    let project = Project::with_app("gpus = ['gfx90a']");
    let _slurm = Slurm::start_for(&project);
    let show = "imgbuild run app --gpu gfx90a -- sh -c 'echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR $ROCR_VISIBLE_DEVICES$CUDA_VISIBLE_DEVICES'";
    let ranks = |options| {
        project.sh(&format!("srun --nodes 2 --ntasks-per-node 2 {options} {show}")).succeeds()
    };
    assert_eq!(
        sorted(&ranks("--gpus-per-node 2")),
        ["0/4 0/2 node1 0,1", "1/4 1/2 node1 0,1", "2/4 0/2 node1 0,1", "3/4 1/2 node1 0,1"]
    );
    assert_eq!(
        sorted(&ranks("--gpus-per-task 1")),
        ["0/4 0/2 node1 0", "1/4 0/2 node1 1", "2/4 0/2 node1 0", "3/4 0/2 node1 1"]
    );
    assert!(project.sh(&format!("MASTER_ADDR=mine srun {show}")).succeeds().contains("mine"));
    // On a Cray, Slurm sets these too. An mpirun's ranks have Slurm's numbers of its daemon.
    let with = |variables| project.sh(&format!("srun env {variables} {show}")).succeeds();
    assert_eq!(with("PALS_RANKID=0 PALS_LOCAL_RANKID=0"), "0/1 0/1 node1\n");
    assert_eq!(
        with("PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3"),
        "5/6 2/3 node1\n"
    );
    // A batch script is no rank.
    let script = format!("printf '#!/bin/sh\\n#SBATCH -n 4\\n%s' \"$show\" {SUBMIT}");
    assert_eq!(project.sh(&script).env("show", show).succeeds(), "/ /\n");
}

#[test]
fn ranks_share_a_port_and_caches_that_no_other_job_or_image_has() {
    let project = Project::with_app("");
    let _slurm = Slurm::start_for(&project);
    project.write("specs/sites/ours.toml", "scratch = '$PWD/disk'").write("disk/other", "");
    project.imgbuild("make app --name second").succeeds();
    let script = "show='touch $MIOPEN_USER_DB_PATH/a $TRITON_CACHE_DIR/a $TORCH_EXTENSIONS_DIR/a && echo $MASTER_PORT $TRITON_CACHE_DIR'
        step() { srun imgbuild run $1 --site ours -- sh -c \"$show\"; }; step app; step second";
    project.write("steps", format!("#!/bin/bash -e\n#SBATCH --ntasks=2\n{script}"));
    let said = [(); 2].map(|()| project.sh(&format!("cat steps {SUBMIT}")).succeeds()).concat();
    let pairs = Vec::from_iter(said.lines().map(|line| line.split_once(' ').unwrap()));
    let (ports, caches): (BTreeSet<_>, BTreeSet<_>) = pairs.iter().copied().unzip();
    assert_eq!((pairs.len(), ports.len(), caches.len()), (8, 4, 4), "{said}");
    let own = project.path("disk/imgbuild-0/");
    assert!(caches.iter().all(|it| it.starts_with(own.to_str().unwrap())), "{said}");
}

#[test]
fn words_arrive_through_a_script_and_a_damaged_copy_stops_it() {
    let project = Project::with_app("");
    let _slurm = Slurm::start_for(&project);
    project
        .write("specs/sites/ours.toml", "job.scheduler = 'slurm'")
        .sh("cp out/app.sif \"it's \\$my.sif\"")
        .succeeds();
    assert_words_arrive(&project, |rest| {
        format!("imgbuild job it*.sif --site ours --name \"it's #1\" {rest} {SUBMIT}")
    });
    assert!(project.sh("squeue --states=all --format=%j").succeeds().contains("it's #1\n"));
    project
        .imgbuild("job app --site ours --account $'a\\nb'")
        .fails(2, r"the option `--account=a\nb`");

    let script = "imgbuild job app --site ours -- touch started | sed '/^sbcast/a truncate -s 40000 \"$image\"'";
    project.sh(&format!("{script} {SUBMIT}")).fails(1, "FAILED");
    assert!(!project.path("started").exists());
}
