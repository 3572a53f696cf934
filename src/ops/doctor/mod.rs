//! What this machine can do, found by trying.

mod command;
mod site_profile;

use std::path::Path;
use std::process::Command;

use serde::Serialize;

pub use command::{DoctorRequest, DoctorResult, doctor};
pub use site_profile::profile;

use crate::base::diagnostic::quoted_list;
use crate::image::Files;
use crate::ops::check::Loader;
use crate::ops::{build, launch};
use crate::recipe::spec::{Runtime, Site};
use crate::storage::scratch::Scratch;
use crate::storage::store::Store;
use crate::system::config::Config;
use crate::system::gpus;

/// Less than a small stack takes.
const LITTLE_ROOM: u64 = 5_000_000_000;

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
    let mut symptoms = Vec::from(for_building(config));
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

    let machine = Files::of_host(launch::search_path(site));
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
    let untried = || Err("not tried".to_owned());
    let (namespaces, overlay) = match scratch.as_ref().map(build::try_sandbox) {
        Ok(Ok(true)) => (Ok("allowed".into()), Ok("works".into())),
        Ok(Ok(false)) => (Ok("allowed".into()), Err("each step copies its files".into())),
        Ok(Err(error)) => (Err(said(error)), untried()),
        Err(_) => (untried(), untried()),
    };
    let shown = |path: &Path| path.display().to_string();
    let essential =
        |name, found, remedy| Symptom { is_essential: true, ..symptom(name, found, remedy) };
    [
        essential(
            "store",
            store.map(|_| shown(&config.store)),
            "set `IMGBUILD_STORE` to a folder that you can write to",
        ),
        essential(
            "scratch",
            scratch.map(|_| shown(&config.scratch)),
            "set `IMGBUILD_SCRATCH` to a folder on a local disk",
        ),
        essential(
            "namespaces",
            namespaces,
            "ask for unprivileged user namespaces, or build elsewhere and `pull` here",
        ),
        symptom(
            "overlay",
            overlay,
            "builds are faster with Linux 5.11, and `IMGBUILD_SCRATCH` on a local ext4 or XFS",
        ),
    ]
}

fn room(place: &Path) -> Option<Result<String, String>> {
    let free = crate::system::host::free_space(place)?;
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
