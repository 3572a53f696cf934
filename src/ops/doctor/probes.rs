//! Finds out by trying whether this machine can build and run images.

use std::path::Path;
use std::process::Command;

use serde::Serialize;

use crate::base::diagnostic::quoted_list;
use crate::image::Files;
use crate::ops::check::Loader;
use crate::ops::{build, launch};
use crate::recipe::spec::{Runtime, Site};
use crate::storage::scratch::Scratch;
use crate::storage::store::Store;
use crate::system::config::Config;
use crate::system::{gpus, host};

/// Even a small stack takes more bytes than this.
const MIN_FREE_SPACE: u64 = 5_000_000_000;

/// The result of probing one thing that imgbuild needs.
#[derive(Serialize)]
pub struct Probe {
    pub name: String,
    pub found: String,
    /// What to do about it, if the probe failed.
    pub remedy: Option<String>,
    /// Whether nothing can be built while the probe fails.
    pub is_essential: bool,
}

/// What a probe found, in words, whether it passed or failed.
type Outcome = Result<String, String>;

impl Probe {
    fn new(name: &str, outcome: Outcome, remedy: &str) -> Self {
        let (found, remedy) = match outcome {
            Ok(found) => (found, None),
            Err(problem) => (problem, Some(remedy.into())),
        };
        Self { name: name.into(), found, remedy, is_essential: false }
    }

    fn essential(name: &str, outcome: Outcome, remedy: &str) -> Self {
        Self { is_essential: true, ..Self::new(name, outcome, remedy) }
    }
}

pub fn probe_machine(config: &Config, site: &Site) -> Vec<Probe> {
    let mut probes = Vec::from(probe_building(config));
    for (name, folder) in [("store's room", &config.store), ("scratch's room", &config.scratch)] {
        if let Some(outcome) = probe_free_space(folder) {
            probes.push(Probe::new(name, outcome, "free some space, or move it to a larger disk"));
        }
    }
    let gpus = match gpus::devices().len() {
        0 => Err("none found".into()),
        count => Ok(format!("{count}: {}", quoted_list(gpus::detect()))),
    };
    let runtime = site.runtime.or_else(launch::installed_runtime).unwrap_or(Runtime::Apptainer);
    let runtime_version = match runtime {
        // pyxis is a plugin of srun, and enroot does its work.
        Runtime::Pyxis => probe_version("enroot", "version"),
        _ => probe_version(runtime.name(), "--version"),
    };
    probes.extend([
        Probe::new("GPU", gpus, "building needs none; give `pull` a `--gpu` or a `--site`"),
        Probe::new(
            "runtime",
            runtime_version,
            "load the cluster's module for it, or install Apptainer",
        ),
        Probe::new(
            "git",
            probe_version("git", "--version"),
            "install it, or bring git sources in a bundle",
        ),
    ]);
    if matches!(runtime, Runtime::Apptainer | Runtime::Singularity) {
        let fuse = fs_err::OpenOptions::new().write(true).open("/dev/fuse");
        probes.push(Probe::new(
            "FUSE",
            fuse.map(|_| "allowed".into()).map_err(|error| error.to_string()),
            "unless the runtime is set-uid, give `run` the flag `--runtime-option=--unsquash`",
        ));
    }
    // podman-hpc brings the site's libraries itself.
    if runtime != Runtime::PodmanHpc {
        let host_files = Files::from_host(launch::search_path(site));
        let loader = Loader::new(&host_files);
        let remedy = launch::missing_library_remedy(site);
        for name in site.host_libraries() {
            let path = loader.find(name.as_bytes()).map(|library| format!("/{}", library.path));
            probes.push(Probe::new(name, path.ok_or("not found".into()), &remedy));
        }
    }
    probes
}

fn probe_building(config: &Config) -> [Probe; 4] {
    let describe = |error: anyhow::Error| format!("{error:#}");
    let store = Store::open(&config.store).and_then(|store| store.create_file()).map_err(describe);
    let scratch = Scratch::open(&config.scratch).map_err(describe);
    let untried = || Err("not tried".to_owned());
    let (namespaces, overlay) = match scratch.as_ref().map(build::try_sandbox) {
        Ok(Ok(true)) => (Ok("allowed".into()), Ok("works".into())),
        Ok(Ok(false)) => (Ok("allowed".into()), Err("each step copies its files".into())),
        Ok(Err(error)) => (Err(describe(error)), untried()),
        Err(_) => (untried(), untried()),
    };
    let shown = |path: &Path| path.display().to_string();
    [
        Probe::essential(
            "store",
            store.map(|_| shown(&config.store)),
            "set `IMGBUILD_STORE` to a folder that you can write to",
        ),
        Probe::essential(
            "scratch",
            scratch.map(|_| shown(&config.scratch)),
            "set `IMGBUILD_SCRATCH` to a folder on a local disk",
        ),
        Probe::essential(
            "namespaces",
            namespaces,
            "ask for unprivileged user namespaces, or build elsewhere and `pull` here",
        ),
        Probe::new(
            "overlay",
            overlay,
            "builds are faster with Linux 5.11, and `IMGBUILD_SCRATCH` on a local ext4 or XFS",
        ),
    ]
}

fn probe_free_space(folder: &Path) -> Option<Outcome> {
    let free = host::free_space(folder)?;
    let found = format!("{} free", bytesize::ByteSize(free).display().si());
    Some(if free < MIN_FREE_SPACE { Err(found) } else { Ok(found) })
}

fn probe_version(program: &str, flag: &str) -> Outcome {
    let output = Command::new(program)
        .arg(flag)
        .output()
        .map_err(|_| format!("no `{program}` on `PATH`"))?;
    match String::from_utf8_lossy(&output.stdout).lines().next() {
        Some(line) if output.status.success() => Ok(line.into()),
        _ => Err(format!("`{program} {flag}` fails")),
    }
}
