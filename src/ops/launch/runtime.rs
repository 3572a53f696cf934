//! The command line of each runtime.

use std::fmt::{self, Display};
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Error, Result, bail};
use serde::Serialize;

use super::bind::text_of;
use super::environment::{host_variables, is_among};
use super::{BREAK, Bind, Container, Request, Runnable};
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::quote_if_needed;
use crate::base::target::Vendor;
use crate::recipe::spec::Runtime;
use crate::system::host;

/// Podman passes on only the variables that it is told to.
const FOR_PODMAN: &str = "
    SLURM_* PMI_* PALS_* MPICH_* FI_* NCCL_* CCL_* HSA_* OMP_* TORCH_* HF_* http_proxy https_proxy no_proxy
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES ZE_AFFINITY_MASK HOME TERM USER";

#[derive(Default, Serialize)]
pub struct Invocation {
    unset: Vec<String>,
    env: std::collections::BTreeMap<String, String>,
    command: Vec<String>,
}

/// The first that is on `PATH`.
pub fn installed_runtime() -> Option<Runtime> {
    let usual = [Runtime::Apptainer, Runtime::Singularity, Runtime::Podman];
    usual.into_iter().find(|runtime| which::which(runtime.name()).is_ok())
}

impl Invocation {
    pub(super) fn new(image: &Runnable, request: &Request, container: Container) -> Result<Self> {
        let mut invocation = Self::default();
        invocation.add([request.runtime.name()]);
        match request.runtime {
            Runtime::Apptainer | Runtime::Singularity => {
                invocation.apptainer(image, request, container)?
            }
            Runtime::Podman | Runtime::PodmanHpc => invocation.podman(image, request, container)?,
            Runtime::Pyxis => bail!(
                Diagnostic::bad_input("pyxis is a part of `srun`, and cannot be started from here")
                    .hint("`imgbuild job` writes a script for it; or give `--runtime apptainer`")
            ),
        }
        invocation.add(&request.command);
        Ok(invocation)
    }

    fn add(&mut self, words: impl IntoIterator<Item: Display>) {
        self.command.extend(words.into_iter().map(|word| word.to_string()));
    }

    fn mount(&mut self, binds: &[Bind]) -> Result<()> {
        for (number, bind) in binds.iter().enumerate() {
            if binds[number + 1..].iter().all(|later| later.target != bind.target) {
                self.add(["--mount", &bind.as_mount()?]);
            }
        }
        Ok(())
    }

    fn apptainer(
        &mut self,
        image: &Runnable,
        request: &Request,
        container: Container,
    ) -> Result<()> {
        // Unlike `--env`, these are not split at commas.
        let prefix = request.runtime.name().to_uppercase();
        self.env = container
            .env
            .set
            .into_iter()
            .map(|(name, value)| (format!("{prefix}ENV_{name}"), value))
            .collect();
        self.unset =
            container.env.hidden.into_iter().filter(|name| !self.env.contains_key(name)).collect();
        self.add([if request.command.is_empty() { "run" } else { "exec" }, "--no-eval"]);
        self.add(match container.vendor {
            Some(Vendor::Cuda) => Some("--nv"),
            // The devices are there without the flag, which would put the host's ROCm before the image's.
            Some(Vendor::Rocm) if image.files.find_named(&["libhsa-runtime64.so"]).is_some() => {
                Some("--no-rocm")
            }
            Some(Vendor::Rocm) => Some("--rocm"),
            Some(Vendor::Xpu) | None => None,
        });
        self.mount(&container.binds)?;
        self.add(container.runtime_options);
        self.add([text_of(&image.path, &[])?]);
        Ok(())
    }

    /// It is made to behave as Apptainer does: on the host's network, and among the user's files.
    fn podman(&mut self, image: &Runnable, request: &Request, container: Container) -> Result<()> {
        let Container { env, binds, vendor, runtime_options } = container;
        self.add(["run", "--rm", "--interactive"]);
        self.add(
            (std::io::stdin().is_terminal() && std::io::stdout().is_terminal()).then_some("--tty"),
        );
        // podman-hpc's own options, which the site lists, see to these.
        if request.runtime == Runtime::Podman {
            // As process 1, a program would ignore SIGTERM.
            self.add([
                "--network=host",
                "--ipc=host",
                "--pid=host",
                "--security-opt=label=disable",
            ]);
            self.add(match vendor {
                Some(Vendor::Cuda) => &["--device=nvidia.com/gpu=all"][..],
                Some(Vendor::Rocm) => {
                    &["--device=/dev/kfd", "--device=/dev/dri", "--group-add=keep-groups"]
                }
                Some(Vendor::Xpu) => &["--device=/dev/dri", "--group-add=keep-groups"],
                None => &[],
            });
        }
        let here = std::env::current_dir()?;
        let usual = [host::path_variable("HOME"), Some(here.clone())].into_iter().flatten();
        let usual =
            usual.filter(|it: &PathBuf| it.is_dir() && it.parent().is_some()).map(Bind::in_place);
        self.mount(&Vec::from_iter(usual.chain(binds)))?;
        self.add(["--workdir", text_of(&here, &[])?]);
        let is_passed = |name: &String| {
            is_among(name, FOR_PODMAN) && !env.hidden.contains(name) && !env.set.contains_key(name)
        };
        self.add(
            host_variables().map(|it| it.0).filter(is_passed).map(|name| format!("--env={name}")),
        );
        for (name, value) in &env.set {
            // By name alone where that will do, so that a token stays off the command line.
            let is_exported = host::text_variable(name).as_ref() == Some(value);
            self.add([if is_exported {
                format!("--env={name}")
            } else {
                format!("--env={name}={value}")
            }]);
        }
        self.add((!request.command.is_empty()).then_some("--entrypoint="));
        self.add(runtime_options);
        match request.runtime {
            Runtime::Podman => self.add([format!("oci:{}", text_of(&image.path, &[':'])?)]),
            // podman-hpc would take a `--gpu` out of the user's own command.
            _ => self.add(["--pull=never", "--", &image.tag()]),
        }
        Ok(())
    }

    /// The runtime takes this process's place, so signals and the exit status need no go-between.
    pub fn exec(&self) -> Error {
        let mut command = Command::new(&self.command[0]);
        self.unset.iter().fold(&mut command, Command::env_remove);
        let error = command.args(&self.command[1..]).envs(&self.env).exec();
        Diagnostic::failure(format!("cannot start `{}`: {error}", self.command[0]))
            .hint("load its module, or choose another with `--runtime`; `imgbuild doctor` shows what is there")
            .into()
    }
}

/// A command for a shell, with each option on a line of its own.
impl Display for Invocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("env")?;
        self.unset.iter().try_for_each(|name| write!(f, " -u {}", quote_if_needed(name)))?;
        for (name, value) in &self.env {
            write!(f, "{BREAK}{}={}", quote_if_needed(name), quote_if_needed(value))?;
        }
        for (number, word) in self.command.iter().enumerate() {
            let starts_line = number == 0 || word == "--mount" || word.starts_with("--env=");
            write!(f, "{}{}", if starts_line { BREAK } else { " " }, quote_if_needed(word))?;
        }
        writeln!(f)
    }
}
