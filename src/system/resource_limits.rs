//! How much of this machine a build may use: what the cgroup and Slurm allow.

use std::num::NonZero;
use std::path::Path;

use crate::system::host;

const CGROUPS: &str = "/sys/fs/cgroup";

fn slurm(name: &str) -> Option<u64> {
    host::text_variable(&format!("SLURM_{name}"))?.parse().ok().filter(|&number| number > 0)
}

/// The standard library heeds the affinity and the cgroup's quota. Not every site's Slurm sets those.
pub fn cpus() -> NonZero<usize> {
    let given = slurm("CPUS_PER_TASK")
        .or(slurm("CPUS_ON_NODE"))
        .and_then(|it| NonZero::new(it.try_into().ok()?));
    let usable = std::thread::available_parallelism().ok();
    given.into_iter().chain(usable).min().unwrap_or(NonZero::<usize>::MIN)
}

/// In bytes.
pub fn memory() -> u64 {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let available = read("/proc/meminfo").lines().find_map(|line| {
        Some(
            line.strip_prefix("MemAvailable:")?
                .trim()
                .trim_end_matches(" kB")
                .parse::<u64>()
                .ok()?
                << 10,
        )
    });
    let per_cpu = || Some(slurm("MEM_PER_CPU")? * slurm("CPUS_ON_NODE").unwrap_or(1));
    let given = slurm("MEM_PER_NODE").or_else(per_cpu).map(|mebibytes| mebibytes << 20);
    let limits = [available, given, cgroup_memory(Path::new(CGROUPS), &read("/proc/self/cgroup"))];
    limits.into_iter().flatten().min().unwrap_or(u64::MAX)
}

/// The lowest limit on the way from this process's groups to the root, in version 1 or 2.
fn cgroup_memory(root: &Path, memberships: &str) -> Option<u64> {
    let files =
        memberships.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some((root.to_owned(), group, "memory.max")),
            [_, "memory", group] => Some((root.join("memory"), group, "memory.limit_in_bytes")),
            _ => None,
        });
    let limits = files.flat_map(|(root, group, name)| {
        let read = move |group: &Path| {
            std::fs::read_to_string(root.join(group).join(name)).ok()?.trim().parse().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read)
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_above_the_process_s_own_group_counts() {
        let root = tempfile::tempdir().unwrap();
        for (path, limit) in [
            ("job/memory.max", "16\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/old/memory.limit_in_bytes", "8\n"),
        ] {
            std::fs::create_dir_all(root.path().join(path).with_file_name("")).unwrap();
            std::fs::write(root.path().join(path), limit).unwrap();
        }
        assert_eq!(cgroup_memory(root.path(), "0::/job/step\n"), Some(16));
        assert_eq!(cgroup_memory(root.path(), "3:cpu:/job\n2:memory:/old\n0::/\n"), Some(8));
        assert_eq!(cgroup_memory(root.path(), "0::/other\n"), None);
    }
}
