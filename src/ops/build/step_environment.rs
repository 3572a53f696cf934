//! The fixed environment of a step, which keeps compilers and archivers reproducible.

use std::collections::BTreeMap;

use crate::format::tree::EPOCH;
use crate::ops::build::HOME;
use crate::recipe::plan::Step;
use crate::recipe::spec::DEFAULT_PATH;

/// All of a step's variables. Nothing comes from the host.
pub fn environment(step: &Step, jobs: usize) -> BTreeMap<String, String> {
    let epoch = EPOCH.to_string();
    let jobs = jobs.to_string();
    let fixed = [
        ("DEBIAN_FRONTEND", "noninteractive"),
        ("HOME", HOME),
        ("LANG", "C.UTF-8"),
        // Otherwise nvcc writes the names of its temporary files, with a process id, into its output.
        ("NVCC_APPEND_FLAGS", "--objdir-as-tempdir"),
        ("PATH", DEFAULT_PATH),
        // pip would otherwise wait for an index that it cannot reach.
        ("PIP_NO_INDEX", "1"),
        ("PIP_ROOT_USER_ACTION", "ignore"),
        ("PYTHONDONTWRITEBYTECODE", "1"),
        ("PYTHONHASHSEED", "0"),
        ("SOURCE_DATE_EPOCH", &epoch),
        ("TZ", "UTC"),
        ("USER", "root"),
        ("CMAKE_BUILD_PARALLEL_LEVEL", &jobs),
        ("JOBS", &jobs),
        ("MAX_JOBS", &jobs),
    ];
    fixed
        .map(|(name, value)| (name.into(), value.into()))
        .into_iter()
        .chain(step.env.clone())
        .collect()
}
