//! How much of this machine a build may use: what the cgroup and Slurm allow.

use std::num::NonZero;
use std::path::Path;

use crate::system::host;

const CGROUPS: &str = "/sys/fs/cgroup";

fn slurm_number(name: &str) -> Option<u64> {
    host::text_variable(&format!("SLURM_{name}"))?.parse().ok().filter(|&number| number > 0)
}

/// The number of cores to use. The standard library honours the affinity and the cgroup's quota,
/// but not every site's Slurm sets those, so Slurm's variables count too.
pub fn cpus() -> NonZero<usize> {
    let allocated = slurm_number("CPUS_PER_TASK")
        .or(slurm_number("CPUS_ON_NODE"))
        .and_then(|count| NonZero::new(count.try_into().ok()?));
    let usable = std::thread::available_parallelism().ok();
    allocated.into_iter().chain(usable).min().unwrap_or(NonZero::<usize>::MIN)
}

/// The bytes of memory to use: the least of what is available, and what Slurm and the cgroup allow.
pub fn memory() -> u64 {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let available = read("/proc/meminfo").lines().find_map(|line| {
        let value = line.strip_prefix("MemAvailable:")?.trim();
        let kibibytes: u64 = value.trim_end_matches(" kB").parse().ok()?;
        Some(kibibytes << 10)
    });
    let per_cpu = || Some(slurm_number("MEM_PER_CPU")? * slurm_number("CPUS_ON_NODE").unwrap_or(1));
    let allocated = slurm_number("MEM_PER_NODE").or_else(per_cpu).map(|mebibytes| mebibytes << 20);
    let limits =
        [available, allocated, cgroup_memory(Path::new(CGROUPS), &read("/proc/self/cgroup"))];
    limits.into_iter().flatten().min().unwrap_or(u64::MAX)
}

/// The lowest memory limit of this process's cgroups and their ancestors, in cgroup v1 or v2.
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
    fn the_limit_of_an_ancestor_cgroup_counts() {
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
