//! Writes a site's profile from what this machine has.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;

use crate::image::Files;
use crate::ops::check::Loader;
use crate::ops::launch;
use crate::recipe::spec::Site;
use crate::system::{gpus, host};

const USUAL_MPI: [&str; 2] = ["libmpi.so.12", "libmpifort.so.12"];
/// What a host's MPI opens as it starts.
const USUAL_BINDS: [&str; 2] = ["/opt/cray", "/var/spool/slurmd"];
const USUAL_FABRIC: [&str; 1] = ["libfabric.so.1"];

/// A profile of this machine, with the modules that are loaded now.
pub fn profile() -> Result<String> {
    let machine = Files::of_host(launch::search_path(&Site::default()));
    let gpus = gpus::devices();
    let loader = Loader::new(&machine);
    let today = jiff::Timestamp::try_from(host::now())?.strftime("%F").to_string();
    let list = |names: Vec<&str>| toml::Value::from(names);
    let present = |names: &[&'static str]| {
        list(names.iter().copied().filter(|it| loader.find(it.as_bytes()).is_some()).collect())
    };
    let node = host::node();

    let mut text = format!(
        "description = {}\ndate = \"{today}\"\n",
        toml::Value::from(format!("As found on {node}"))
    );
    let schedulers = [("sbatch", "slurm"), ("qsub", "pbs")];
    let scheduler = schedulers.into_iter().find(|(program, _)| which::which(program).is_ok());
    let is_in_job = ["SLURM_JOB_ID", "PBS_JOBID"].iter().any(|name| host::variable(name).is_some());
    match gpus.first().filter(|_| is_in_job || scheduler.is_none()) {
        Some(gpu) => writeln!(text, "gpu = \"{gpu}\"\ngpus_per_node = {}", gpus.len())?,
        None => writeln!(
            text,
            "# Name the compute nodes' GPUs, or write this file in a job.\n# gpu = \"sm_80\"\n# gpus_per_node = 4"
        )?,
    }
    loader.glibc().iter().try_for_each(|minor| writeln!(text, "glibc = \"2.{minor}\""))?;
    launch::installed_runtime()
        .iter()
        .try_for_each(|it| writeln!(text, "runtime = \"{}\"", it.name()))?;
    let modules = host::text_variable("LOADEDMODULES").unwrap_or_default();
    writeln!(text, "modules = {}", list(modules.split(':').filter(|it| !it.is_empty()).collect()))?;
    writeln!(
        text,
        "binds = {}",
        list(USUAL_BINDS.into_iter().filter(|it| Path::new(it).exists()).collect())
    )?;
    writeln!(text, "# A folder on each node's own disk.\nscratch = \"/tmp\"")?;
    writeln!(
        text,
        "\n[mpi]\nlibraries = {}\n\n[fabric]\nlibraries = {}",
        present(&USUAL_MPI),
        present(&USUAL_FABRIC)
    )?;
    if let Some((_, name)) = scheduler {
        writeln!(text, "\n[job]\nscheduler = \"{name}\"")?;
    }
    Ok(text)
}
