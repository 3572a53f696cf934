//! A site: what imgbuild knows of a machine that images run on.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::spanned::{File, Text};
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::is_identifier;
use crate::base::target::Target;

type Env = BTreeMap<Text, String>;

/// The default is a machine of which nothing is known. Its folders may hold `$NAME`.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Site {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub file: Option<File>,
    pub description: String,
    /// Of its facts.
    pub date: Option<Text>,
    gpu: Option<Text>,
    #[serde(skip)]
    pub target: Option<Target>,
    pub gpus_per_node: Option<usize>,
    glibc: Option<Text>,
    /// The newest release of CUDA or ROCm that its GPU driver runs.
    pub driver: Option<Text>,
    pub modules: Vec<String>,
    pub runtime: Option<Runtime>,
    pub runtime_options: Vec<String>,
    /// A folder on each node's own disk.
    pub scratch: Option<Text>,
    pub binds: Vec<String>,
    /// Searched for the host's libraries before its `LD_LIBRARY_PATH`.
    pub library_path: Vec<String>,
    /// Every image gets these from the host.
    pub libraries: Vec<String>,
    pub env: Env,
    pub mpi: Mpi,
    pub fabric: Fabric,
    pub job: Jobs,
}

/// It holds for an image that has the first of `libraries`.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Mpi {
    pub libraries: Vec<String>,
    pub preload: Vec<String>,
    pub env: Env,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Fabric {
    pub libraries: Vec<String>,
    /// What NCCL or RCCL must find, or it falls back to sockets.
    pub plugin: Option<String>,
    /// These two hold on more than one node only.
    pub env: Env,
    pub runtime_options: Vec<String>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Jobs {
    pub scheduler: Option<Scheduler>,
    pub queue: Option<String>,
    pub cpus_per_node: Option<usize>,
    /// For sbatch or qsub.
    pub options: Vec<String>,
    /// For srun or mpiexec.
    pub launch_options: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Scheduler {
    Slurm,
    Pbs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Runtime {
    Apptainer,
    Singularity,
    Podman,
    PodmanHpc,
    Pyxis,
}

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Apptainer => "apptainer",
            Self::Singularity => "singularity",
            Self::Podman => "podman",
            Self::PodmanHpc => "podman-hpc",
            Self::Pyxis => "pyxis",
        }
    }

    /// The ending of what it runs, among the things that `make` writes.
    pub fn format(self) -> &'static str {
        match self {
            Self::Apptainer | Self::Singularity => "sif",
            Self::Podman | Self::PodmanHpc => "oci",
            Self::Pyxis => "sqsh",
        }
    }
}

impl Site {
    pub fn parse(name: &str, file: &File) -> Result<Self, Diagnostic> {
        let site: Self = file.parse()?;
        let target = site
            .gpu
            .as_ref()
            .map(|gpu| gpu.parse().map_err(|error: Diagnostic| error.at(&gpu.place())));
        if let Some(glibc) = site.glibc.as_ref().filter(|_| site.glibc().is_none()) {
            return Err(glibc.error("this is no version of glibc").hint("write it as `2.38`"));
        }
        let tables = [&site.env, &site.mpi.env, &site.fabric.env];
        if let Some(name) = tables.iter().flat_map(|it| it.keys()).find(|it| !is_identifier(it)) {
            return Err(name
                .error("this is no variable's name")
                .hint("use letters, digits and `_`"));
        }
        // It stands between double quotes in a batch script.
        let is_unfit = |it: &&Text| it.contains(['"', '`', '\\', '(', '[', '\n']);
        if let Some(scratch) = site.scratch.as_ref().filter(is_unfit) {
            return Err(scratch
                .error("`scratch` holds what a shell would run or misread")
                .hint("write a plain path, in which `$NAME` may stand"));
        }
        Ok(Self {
            name: name.into(),
            file: Some(file.clone()),
            target: target.transpose()?,
            ..site
        })
    }

    /// For another runtime than its own, which would not know its options.
    pub fn without_runtime(mut self) -> Self {
        if self.runtime.take().is_some() {
            self.runtime_options.clear();
            self.fabric.runtime_options.clear();
        }
        self
    }

    /// The minor version of the host's.
    pub fn glibc(&self) -> Option<u32> {
        self.glibc.as_ref()?.strip_prefix("2.")?.parse().ok()
    }

    /// Whether an image for `target` is one for this site.
    pub fn is_served_by(&self, target: Option<&Target>) -> bool {
        target.zip(self.target.as_ref()).is_none_or(|(code, gpu)| code.fit_on(gpu).is_some())
    }

    /// The libraries that must be the host's, whatever an image has.
    pub fn host_libraries(&self) -> impl Iterator<Item = &String> {
        [&self.libraries, &self.mpi.libraries, &self.mpi.preload, &self.fabric.libraries]
            .into_iter()
            .flatten()
    }
}
