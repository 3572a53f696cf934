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
/// A host's MPI opens files in these folders as it starts.
const USUAL_BINDS: [&str; 2] = ["/opt/cray", "/var/spool/slurmd"];
const USUAL_FABRIC: [&str; 1] = ["libfabric.so.1"];

/// Returns a profile of this machine as TOML, with the modules that are loaded now.
pub fn detect_site_profile() -> Result<String> {
    let host_files = Files::from_host(launch::search_path(&Site::default()));
    let loader = Loader::new(&host_files);
    let gpus = gpus::devices();
    let today = jiff::Timestamp::try_from(host::now())?.strftime("%F").to_string();
    let description = toml::Value::from(format!("As found on {}", host::node_name()));

    let mut text = format!("description = {description}\ndate = \"{today}\"\n");
    let schedulers = [("sbatch", "slurm"), ("qsub", "pbs")];
    let scheduler = schedulers.into_iter().find(|(program, _)| which::which(program).is_ok());
    let is_in_job = ["SLURM_JOB_ID", "PBS_JOBID"].iter().any(|name| host::variable(name).is_some());
    // The GPUs of a login node say nothing about those of the compute nodes.
    let is_login_node = scheduler.is_some() && !is_in_job;
    match gpus.first() {
        Some(gpu) if !is_login_node => {
            writeln!(text, "gpu = \"{gpu}\"\ngpus_per_node = {}", gpus.len())?;
        }
        _ => writeln!(
            text,
            "# Name the compute nodes' GPUs, or write this file in a job.\n# gpu = \"sm_80\"\n# gpus_per_node = 4"
        )?,
    }
    if let Some(minor) = loader.glibc_minor() {
        writeln!(text, "glibc = \"2.{minor}\"")?;
    }
    if let Some(runtime) = launch::installed_runtime() {
        writeln!(text, "runtime = \"{}\"", runtime.name())?;
    }
    let modules = host::text_variable("LOADEDMODULES").unwrap_or_default();
    let modules = toml_list(modules.split(':').filter(|module| !module.is_empty()));
    let binds = toml_list(USUAL_BINDS.into_iter().filter(|path| Path::new(path).exists()));
    writeln!(text, "modules = {modules}\nbinds = {binds}")?;
    writeln!(text, "# A folder on each node's own disk.\nscratch = \"/tmp\"")?;
    let is_installed = |name: &&str| loader.find(name.as_bytes()).is_some();
    let mpi = toml_list(USUAL_MPI.into_iter().filter(is_installed));
    let fabric = toml_list(USUAL_FABRIC.into_iter().filter(is_installed));
    writeln!(text, "\n[mpi]\nlibraries = {mpi}\n\n[fabric]\nlibraries = {fabric}")?;
    if let Some((_, name)) = scheduler {
        writeln!(text, "\n[job]\nscheduler = \"{name}\"")?;
    }
    Ok(text)
}

fn toml_list<'a>(items: impl Iterator<Item = &'a str>) -> toml::Value {
    toml::Value::Array(items.map(toml::Value::from).collect())
}
