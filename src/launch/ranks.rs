//! A task's place in its job, in the variables that `torch.distributed` and DeepSpeed read.

use crate::host;

/// Below the ports that the kernel hands out by itself.
const PORTS: std::ops::Range<usize> = 20_000..30_000;
/// So that the steps of one job, and of jobs that share a node, each get a port of their own.
const PORTS_PER_JOB: usize = 10;

pub struct Rank {
    global: usize,
    local: usize,
    /// What its launcher also tells.
    others: Vec<(&'static str, Option<String>)>,
}

fn number(name: &str) -> Option<usize> {
    host::text_variable(name)?.parse().ok()
}

pub fn job_id() -> Option<usize> {
    number("SLURM_JOB_ID")
        .or_else(|| host::text_variable("PBS_JOBID")?.split(['.', '[']).next()?.parse().ok())
}

/// How many nodes this task's step has. PBS does not say, so `imgbuild job` sets the fabric's variables.
pub fn nodes() -> usize {
    number("SLURM_STEP_NUM_NODES").unwrap_or(1)
}

impl Rank {
    /// A batch script has a `SLURM_PROCID` too, but it is no rank: nobody would join it.
    pub fn of_this_process() -> Option<Self> {
        let text = |it: Option<usize>| it.map(|it| it.to_string());
        if let Some((global, local)) = number("PALS_RANKID").zip(number("PALS_LOCAL_RANKID")) {
            let others = vec![("LOCAL_WORLD_SIZE", text(number("PALS_LOCAL_SIZE")))];
            return Some(Self { global, local, others });
        }
        let (size, node) = (number("SLURM_STEP_NUM_TASKS")?, number("SLURM_NODEID"));
        let on_node = || nth_count(&host::text_variable("SLURM_STEP_TASKS_PER_NODE")?, node?);
        let step = job_id().unwrap_or(0) * PORTS_PER_JOB + number("SLURM_STEP_ID").unwrap_or(0);
        let others = vec![
            ("GROUP_RANK", text(node)),
            ("LOCAL_WORLD_SIZE", text(on_node())),
            ("MASTER_ADDR", host::text_variable("SLURM_STEP_NODELIST").map(|it| first_host(&it))),
            ("MASTER_PORT", text(Some(PORTS.start + step % PORTS.len()))),
            ("WORLD_SIZE", text(Some(size))),
        ];
        Some(Self { global: number("SLURM_PROCID")?, local: number("SLURM_LOCALID")?, others })
    }

    pub fn is_first(&self) -> bool {
        self.global == 0
    }

    /// Programs take the local rank for a GPU's number, and a task that is bound to one GPU has only 0.
    pub fn variables(&self, visible_gpus: Option<usize>) -> Vec<(&'static str, String)> {
        let local =
            visible_gpus.and_then(|gpus| self.local.checked_rem(gpus)).unwrap_or(self.local);
        let others = self.others.iter().filter_map(|(name, value)| Some((*name, value.clone()?)));
        others
            .chain([("LOCAL_RANK", local.to_string()), ("RANK", self.global.to_string())])
            .collect()
    }
}

/// Of a list such as `rack[1-2]-node[07,09-12],spare`.
fn first_host(list: &str) -> String {
    let (mut name, mut rest) = (String::new(), list);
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
