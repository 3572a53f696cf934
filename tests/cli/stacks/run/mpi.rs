//! An MPI program under the real Slurm.

use crate::harness::peers::installed;
use crate::harness::slurm::{SUBMIT, Slurm, sorted_lines};
use crate::harness::{Project, Run};

#[test]
fn a_job_script_sums_over_two_nodes_with_the_host_mpich() {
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
    assert_eq!(sorted_lines(&job("--nodes 2")), [line(0, "yes"), line(1, "yes")]);
    assert_eq!(
        sorted_lines(&job("--nodes 2 --option=--export=ALL,FI_TUNED=")),
        [line(0, "None"), line(1, "None")]
    );
    assert_eq!(sorted_lines(&job("--tasks-per-node 2")), [line(0, "None"), line(1, "None")]);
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
