//! What this machine can do, found by trying, and a site's profile made of that.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde::Serialize;

use crate::check::{Loader, Subject};
use crate::config::Config;
use crate::diagnostic::quoted_list;
use crate::sandbox::NO_NAMESPACE;
use crate::scratch::Scratch;
use crate::spec::{Runtime, Site};
use crate::store::Store;
use crate::{build, gpus, host, launch};

/// By the number that `statfs` gives. An overlay cannot be built on them.
const SHARED_FILE_SYSTEMS: [(i64, &str); 4] =
    [(0x6969, "NFS"), (0x0bd0_0bd0, "Lustre"), (0x4750_4653, "GPFS"), (0x1983_0326, "BeeGFS")];
/// Less than a small stack takes.
const LITTLE_ROOM: u64 = 5_000_000_000;
const USUAL_MPI: [&str; 2] = ["libmpi.so.12", "libmpifort.so.12"];
/// What a host's MPI opens as it starts.
const USUAL_BINDS: [&str; 2] = ["/opt/cray", "/var/spool/slurmd"];
const USUAL_FABRIC: [&str; 1] = ["libfabric.so.1"];

#[derive(Serialize)]
pub struct Symptom {
    pub name: String,
    pub found: String,
    /// `None` if nothing lacks.
    pub remedy: Option<String>,
    /// Whether nothing can be built while it lacks.
    pub is_essential: bool,
}

fn symptom(name: &str, found: Result<String, String>, remedy: &str) -> Symptom {
    let remedy = found.is_err().then(|| remedy.into());
    Symptom {
        name: name.into(),
        found: found.unwrap_or_else(|lack| lack),
        remedy,
        is_essential: false,
    }
}

pub fn examine(config: &Config, site: &Site) -> Vec<Symptom> {
    let mut symptoms =
        Vec::from(for_building(config).map(|it| Symptom { is_essential: true, ..it }));
    for (name, place) in [("store's room", &config.store), ("scratch's room", &config.scratch)] {
        symptoms.extend(
            room(place).map(|it| symptom(name, it, "free some space, or move it to a larger disk")),
        );
    }
    let found = gpus::devices();
    let gpu = found.first().map(|_| format!("{}: {}", found.len(), quoted_list(gpus::detect())));
    let runtime = site.runtime.or_else(launch::installed_runtime).unwrap_or(Runtime::Apptainer);
    // pyxis is a plug-in of srun, and enroot does its work.
    let (program, flag) = if runtime == Runtime::Pyxis {
        ("enroot", "version")
    } else {
        (runtime.name(), "--version")
    };
    symptoms.extend([
        symptom(
            "GPU",
            gpu.ok_or("none found".into()),
            "building needs none; give `pull` a `--gpu` or a `--site`",
        ),
        symptom(
            "runtime",
            version(program, flag),
            "load the cluster's module for it, or install Apptainer",
        ),
        symptom(
            "apt",
            version("apt-get", "--version"),
            "lock Debian packages on a machine that has it",
        ),
        symptom("git", version("git", "--version"), "install it, or bring git sources in a bundle"),
    ]);
    if matches!(runtime, Runtime::Apptainer | Runtime::Singularity) {
        let fuse = fs_err::OpenOptions::new().write(true).open("/dev/fuse");
        symptoms.push(symptom(
            "FUSE",
            fuse.map(|_| "allowed".into()).map_err(|error| error.to_string()),
            "unless the runtime is set-uid, give `run` the flag `--runtime-option=--unsquash`",
        ));
    }

    let machine = Subject::of_host(launch::search_path(site));
    let loader = Loader::new(&machine);
    let remedy = launch::remedy_for_missing(site);
    for name in site.host_libraries().filter(|_| runtime != Runtime::PodmanHpc) {
        let path = loader.find(name.as_bytes()).map(|it| format!("/{}", it.path));
        symptoms.push(symptom(name, path.ok_or("not found".into()), &remedy));
    }
    symptoms
}

fn for_building(config: &Config) -> [Symptom; 4] {
    let said = |error: anyhow::Error| format!("{error:#}");
    let store = Store::open(&config.store).and_then(|it| it.draft()).map_err(said);
    let scratch = Scratch::open(&config.scratch).map_err(said);
    let shared = rustix::fs::statfs(&config.scratch).ok().and_then(|found| {
        SHARED_FILE_SYSTEMS.iter().find(|(number, _)| *number == found.f_type).map(|it| it.1)
    });
    let untried = || Err("not tried".to_owned());
    let (namespaces, overlay) =
        match scratch.as_ref().map(|it| build::try_sandbox(it).map_err(said)) {
            Ok(Ok(())) => (Ok("allowed".into()), Ok("works".into())),
            Ok(Err(error)) if error.contains(NO_NAMESPACE) => (Err(error), untried()),
            Ok(Err(error)) => (Ok("allowed".into()), Err(error)),
            Err(_) => (untried(), untried()),
        };
    let shown = |path: &Path| path.display().to_string();
    let scratch = scratch.and_then(|_| match shared {
        Some(kind) => Err(format!("{} is on {kind}", shown(&config.scratch))),
        None => Ok(shown(&config.scratch)),
    });
    [
        symptom(
            "store",
            store.map(|_| shown(&config.store)),
            "set `IMGBUILD_STORE` to a folder that you can write to",
        ),
        symptom("scratch", scratch, "set `IMGBUILD_SCRATCH` to a folder on a local disk"),
        symptom(
            "namespaces",
            namespaces,
            "ask for unprivileged user namespaces, or build elsewhere and `pull` here",
        ),
        symptom(
            "overlay",
            overlay,
            "it needs user namespaces, Linux 5.11, and a scratch space on ext4, XFS or tmpfs",
        ),
    ]
}

fn room(place: &Path) -> Option<Result<String, String>> {
    let free = rustix::fs::statvfs(place).ok().map(|it| it.f_bavail * it.f_frsize)?;
    let said = format!("{} free", bytesize::ByteSize(free).display().si());
    Some(if free < LITTLE_ROOM { Err(said) } else { Ok(said) })
}

fn version(program: &str, flag: &str) -> Result<String, String> {
    let output = Command::new(program)
        .arg(flag)
        .output()
        .map_err(|_| format!("no `{program}` on `PATH`"))?;
    let first = String::from_utf8_lossy(&output.stdout).lines().next().map(String::from);
    first.filter(|_| output.status.success()).ok_or_else(|| format!("`{program} {flag}` fails"))
}

/// A profile of this machine, with the modules that are loaded now.
pub fn profile() -> Result<String> {
    let (machine, gpus) =
        (Subject::of_host(launch::search_path(&Site::default())), gpus::devices());
    let loader = Loader::new(&machine);
    let today = jiff::Timestamp::try_from(host::now())?.strftime("%F").to_string();
    let list = |names: Vec<&str>| toml::Value::from(names);
    let present = |names: &[&'static str]| {
        list(names.iter().copied().filter(|it| loader.find(it.as_bytes()).is_some()).collect())
    };
    let node = rustix::system::uname().nodename().to_string_lossy().into_owned();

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
