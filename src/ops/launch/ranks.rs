//! A task's place in its job, in the variables that `torch.distributed` and DeepSpeed read.

use crate::system::host;

/// Below the ports that the kernel hands out by itself.
const PORTS: std::ops::Range<usize> = 20_000..30_000;
/// So that the steps of one job, and of jobs that share a node, each get a port of their own.
const PORTS_PER_JOB: usize = 10;

pub struct Rank {
    global: usize,
    local: usize,
    size: Option<usize>,
    local_size: Option<usize>,
    node: Option<usize>,
    pub nodes: usize,
    /// As Slurm lists them.
    hosts: Option<String>,
    step: usize,
}

fn number(name: &str) -> Option<usize> {
    host::text_variable(name)?.parse().ok()
}

pub fn job_id() -> Option<usize> {
    number("SLURM_JOB_ID")
        .or_else(|| host::text_variable("PBS_JOBID")?.split(['.', '[']).next()?.parse().ok())
}

/// What an `mpirun` calls a rank's number, its number on the node, and how many there are of each.
const OF_MPIRUN: [[&str; 4]; 2] = [
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ],
    ["PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", "MPI_LOCALNRANKS"],
];
const OF_PALS: [&str; 4] =
    ["PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_WORLD_SIZE", "PALS_LOCAL_SIZE"];

impl Rank {
    /// The ranks of an `mpirun` inherit Slurm's numbers of its daemons, and Slurm on a Cray also sets those of PALS.
    pub fn of_this_process() -> Option<Self> {
        OF_MPIRUN
            .into_iter()
            .find_map(Self::named)
            .or_else(Self::of_srun)
            .or_else(|| Self::named(OF_PALS))
    }

    /// PBS does not tell the number of nodes, so there `imgbuild job` sets the fabric's variables.
    fn named([global, local, size, local_size]: [&str; 4]) -> Option<Self> {
        Some(Self {
            global: number(global)?,
            local: number(local)?,
            size: number(size),
            local_size: number(local_size),
            node: None,
            nodes: number("SLURM_JOB_NUM_NODES")
                .filter(|_| number(size) != number(local_size))
                .unwrap_or(1),
            hosts: host::text_variable("SLURM_JOB_NODELIST"),
            step: 0,
        })
    }

    /// A batch script has a `SLURM_PROCID` too, but it is no rank: nobody would join it.
    fn of_srun() -> Option<Self> {
        let size = number("SLURM_STEP_NUM_TASKS")?;
        let node = number("SLURM_NODEID");
        let counts = host::text_variable("SLURM_STEP_TASKS_PER_NODE");
        Some(Self {
            global: number("SLURM_PROCID")?,
            local: number("SLURM_LOCALID")?,
            size: Some(size),
            local_size: counts.zip(node).and_then(|(counts, node)| nth_count(&counts, node)),
            node,
            nodes: number("SLURM_STEP_NUM_NODES").unwrap_or(1),
            hosts: host::text_variable("SLURM_STEP_NODELIST"),
            step: number("SLURM_STEP_ID").unwrap_or(0),
        })
    }

    pub fn is_first(&self) -> bool {
        self.global == 0
    }

    /// Programs take the local rank for a GPU's number, and a task that is bound to one GPU has only 0.
    pub fn variables(&self, visible_gpus: Option<usize>) -> Vec<(&'static str, String)> {
        let local =
            visible_gpus.and_then(|gpus| self.local.checked_rem(gpus)).unwrap_or(self.local);
        let step = job_id().unwrap_or(0) * PORTS_PER_JOB + self.step;
        let numbers = [
            ("GROUP_RANK", self.node),
            ("LOCAL_RANK", Some(local)),
            ("LOCAL_WORLD_SIZE", self.local_size),
            ("MASTER_PORT", Some(PORTS.start + step % PORTS.len())),
            ("RANK", Some(self.global)),
            ("WORLD_SIZE", self.size),
        ];
        let numbers = numbers.into_iter().filter_map(|(name, it)| Some((name, it?.to_string())));
        numbers.chain(self.hosts.as_ref().map(|it| ("MASTER_ADDR", first_host(it)))).collect()
    }
}

/// Of a list such as `rack[1-2]-node[07,09-12],spare`.
fn first_host(list: &str) -> String {
    let mut name = String::new();
    let mut rest = list;
    while let Some((before, after)) =
        rest.split_once('[').filter(|(before, _)| !before.contains(','))
    {
        let (ranges, after) = after.split_once(']').unwrap_or((after, ""));
        name.extend([before, ranges.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    name + rest.split(',').next().unwrap_or_default()
}

/// Of a list such as `8(x3),4`.
fn nth_count(list: &str, position: usize) -> Option<usize> {
    let runs = list.split(',').map_while(|run| {
        let (count, times) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        Some(std::iter::repeat_n(count.parse().ok()?, times.parse().ok()?))
    });
    runs.flatten().nth(position)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_s_lists_are_read() {
        for (list, first) in [
            ("frontier[00012-00015,00020]", "frontier00012"),
            ("rack[1-2]-node[07,09-12],spare", "rack1-node07"),
            ("gpu-a,gpu-b[1-2]", "gpu-a"),
        ] {
            assert_eq!(first_host(list), first);
        }
        assert_eq!(
            [0, 2, 3, 4].map(|node| nth_count("8(x3),4", node)),
            [Some(8), Some(8), Some(4), None]
        );
    }
}
