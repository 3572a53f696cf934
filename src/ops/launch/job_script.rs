//! Writes a batch script for people to read and edit.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::num::NonZero;

use anyhow::{Result, bail, ensure};

use super::bind::path_as_str;
use super::environment::{CACHE_VARIABLES, host_only_patterns, matches_any};
use super::host_libraries::HostLibraries;
use super::{Bind, LINE_CONTINUATION, LaunchRequest, RunnableImage, WritableEnv};
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::{join_quoted, quote_if_needed};
use crate::image::outputs::Format;
use crate::ops::check::{self, Destination};
use crate::recipe::spec::{Check, Runtime, Scheduler, Text};
use crate::system::slurm::Allocation;

pub struct BatchJob<'a> {
    pub image: &'a RunnableImage,
    pub request: &'a LaunchRequest,
    pub allocation: &'a Allocation,
    pub name: String,
    pub nodes: NonZero<usize>,
    pub tasks_per_node: usize,
    /// The path of imgbuild.
    pub program: String,
    /// The options to give to `imgbuild run`.
    pub run_options: Vec<String>,
}

impl BatchJob<'_> {
    /// Refuses now what would fail after hours in the queue.
    pub fn check(&self) -> Result<()> {
        let LaunchRequest { site, gpu, runtime, .. } = self.request;
        if !matches!(runtime, Runtime::PodmanHpc | Runtime::Pyxis) {
            HostLibraries::check_present(self.image, site)?;
        }
        let built_for = self.image.files.target.as_ref();
        let device = gpu.as_ref().or(site.target.as_ref());
        // With `HSA_OVERRIDE_GFX_VERSION`, the device runs the code of the image's own target.
        let target = match (built_for, device) {
            (Some(target), Some(device)) if target.gfx_override_for(device).is_some() => built_for,
            _ => device,
        };
        let report = self.image.check(Destination { target, site: Some(site) })?;
        let uses_network = self.nodes.get() > 1;
        let errors = check::describe(
            report.errors().filter(|error| uses_network || error.check != Check::NetworkPlugin),
        );
        ensure!(
            errors.is_empty(),
            Diagnostic::failure(format!(
                "`{}` would not run at `{}`",
                self.image.name(),
                site.name
            ))
            .quote(&errors)
            .hint("`--no-check` writes the script all the same")
        );
        Ok(())
    }

    pub fn script(&self) -> Result<String> {
        let site = &self.request.site;
        let Some(scheduler) = site.job.scheduler else {
            bail!(
                Diagnostic::bad_input(format!("the site `{}` has no scheduler", site.name))
                    .hint("use `imgbuild run`, or set `job.scheduler` in its profile")
            );
        };
        let mut script = String::new();
        let launcher = match scheduler {
            Scheduler::Slurm => self.write_slurm_header(&mut script)?,
            Scheduler::Pbs => self.write_pbs_header(&mut script)?,
        };
        if !site.modules.is_empty() {
            writeln!(script, "\nmodule load {}", join_quoted(&site.modules))?;
        }
        self.write_image_staging(&mut script, scheduler)?;
        if self.nodes.get() > 1 && !site.fabric.env.is_empty() {
            writeln!(
                script,
                "\n# For more than one node only. To switch one off, leave its value empty."
            )?;
            export_defaults(&mut script, &site.fabric.env)?;
        }
        let launcher = [launcher, join_quoted(&site.job.launch_options)].join(" ");
        let launcher = launcher.trim_end();
        let command = join_quoted(&self.request.command);
        if self.request.runtime == Runtime::Pyxis {
            let start = self.write_pyxis_setup(&mut script)?;
            writeln!(script, "\n{launcher}{LINE_CONTINUATION}{start}{LINE_CONTINUATION}{command}")?;
        } else {
            let Self { program, run_options: options, .. } = self;
            let program = quote_if_needed(program);
            let options = join_quoted(options);
            let command = if command.is_empty() {
                command
            } else {
                format!(" --{LINE_CONTINUATION}{command}")
            };
            writeln!(
                script,
                "\n{launcher}{LINE_CONTINUATION}{program} run \"$image\" {options}{command}"
            )?;
        }
        Ok(script)
    }

    fn write_preamble(&self, script: &mut String, submit: &str) -> Result<()> {
        let site = &self.request.site;
        let date = site.date.as_ref().map(|date| format!(", as of {date}")).unwrap_or_default();
        let about = format!("For the site `{}`{date}. Submit it with `{submit}`.", site.name);
        Ok(writeln!(script, "\n# {}\nset -eo pipefail", about.replace(char::is_control, " "))?)
    }

    fn cpus_per_task(&self) -> Option<usize> {
        self.request.site.job.cpus_per_node.map(|cpus| (cpus / self.tasks_per_node).max(1))
    }

    /// Writes the start of the script, and returns the command that starts the ranks.
    fn write_slurm_header(&self, script: &mut String) -> Result<String> {
        let site = &self.request.site;
        let mut options = vec![
            format!("--job-name={}", self.name),
            format!("--nodes={}", self.nodes),
            format!("--ntasks-per-node={}", self.tasks_per_node),
        ];
        options.extend(self.cpus_per_task().map(|cpus| format!("--cpus-per-task={cpus}")));
        // Every task sees all of its node's GPUs, which NCCL needs for its fastest paths.
        options.extend(site.gpus_per_node.map(|gpus| format!("--gpus-per-node={gpus}")));
        options.extend(self.allocation.options(site));
        writeln!(script, "#!/bin/bash")?;
        for option in options {
            let option = check_directive(&option)?;
            match option.split_once('=').filter(|(_, value)| value.contains([' ', '#', '\''])) {
                Some((name, value)) => writeln!(script, "#SBATCH {name}=\"{value}\"")?,
                None => writeln!(script, "#SBATCH {option}")?,
            }
        }
        self.write_preamble(script, "sbatch")?;
        // srun does not inherit this option from the job.
        let launcher = match self.cpus_per_task() {
            Some(_) => r#"srun --cpus-per-task="$SLURM_CPUS_PER_TASK""#,
            None => "srun",
        };
        Ok(launcher.into())
    }

    /// Writes the start of the script, and returns the command that starts the ranks.
    fn write_pbs_header(&self, script: &mut String) -> Result<String> {
        let Allocation { account, time, options, .. } = self.allocation;
        let site = &self.request.site;
        let known = [
            ("-N ", Some(self.name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-"))),
            ("-A ", account.clone()),
            ("-q ", self.allocation.queue(site).cloned()),
            ("-l select=", Some(self.nodes.to_string())),
            ("-l walltime=", time.clone()),
        ];
        let known = known.into_iter().filter_map(|(flag, value)| Some(format!("{flag}{}", value?)));
        // PBS passes on none of the user's environment, so only a login shell has `module`.
        writeln!(script, "#!/bin/bash -l")?;
        for option in known.chain(site.job.options.iter().chain(options).cloned()) {
            writeln!(script, "#PBS {}", check_directive(&option)?)?;
        }
        self.write_preamble(script, "qsub")?;
        writeln!(
            script,
            r#"cd "$PBS_O_WORKDIR"

nodes=$(wc -l < "$PBS_NODEFILE") ranks_per_node={}
export MASTER_ADDR=$HOSTNAME MASTER_PORT=29500 WORLD_SIZE=$((nodes * ranks_per_node))"#,
            self.tasks_per_node
        )?;
        Ok(r#"mpiexec -n "$WORLD_SIZE" --ppn "$ranks_per_node""#.into())
    }

    /// Writes the lines that bring the image to the nodes, and leave its path in `$image`.
    fn write_image_staging(&self, script: &mut String, scheduler: Scheduler) -> Result<()> {
        let LaunchRequest { runtime, site, .. } = self.request;
        let path = quote_if_needed(path_as_str(&self.image.path, &[])?);
        if matches!(runtime, Runtime::Podman | Runtime::PodmanHpc) {
            writeln!(script, "\nimage={path}")?;
        }
        if *runtime == Runtime::PodmanHpc {
            let id = self.image.identity.hex();
            let tag = self.image.tag();
            writeln!(
                script,
                r#"# Other nodes see only an image that was migrated. To spare the job this, run it on a login node.
if ! podman-hpc image exists {tag}; then
    podman-hpc load --input "$image"
    podman-hpc tag {id} {tag}
    podman-hpc migrate {tag}
fi"#
            )?;
        } else if *runtime != Runtime::Podman {
            let (job, each_node, copy) = match scheduler {
                Scheduler::Slurm => (
                    "$SLURM_JOB_ID",
                    r#"srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1"#,
                    r#"sbcast --force "$original" "$image""#,
                ),
                Scheduler::Pbs => (
                    "$PBS_JOBID",
                    r#"mpiexec -n "$nodes" --ppn 1"#,
                    r#"on_each_node cp "$original" "$image""#,
                ),
            };
            let disk = match site.scratch.as_deref() {
                None | Some("/tmp") => "/tmp".into(),
                Some(scratch) => format!("\"{scratch}\"\n[ -d \"$disk\" ] || disk=/tmp"),
            };
            let extension = Format::for_runtime(*runtime).extension();
            writeln!(
                script,
                r#"
# Each node starts from a copy on its own disk. A copy that fails can leave a part, so each is checked.
original={path}
disk={disk}
image="$disk/imgbuild-{job}.{extension}"
on_each_node() {{ {each_node} "$@"; }}
trap 'on_each_node rm -f "$image"' EXIT
{copy}
sum=$(sha256sum < "$original")
on_each_node sh -c 'echo "$1  $2" | sha256sum --check --quiet' - "${{sum%% *}}" "$image""#
            )?;
        }
        Ok(())
    }

    /// Does in the script what `imgbuild run` would, and returns srun's words up to the command.
    fn write_pyxis_setup(&self, script: &mut String) -> Result<String> {
        let LaunchRequest {
            site,
            binds,
            env,
            checkouts,
            writable_env,
            command,
            runtime_options,
            ..
        } = self.request;
        ensure!(
            checkouts.is_empty()
                && matches!(writable_env, WritableEnv::None)
                && !command.is_empty(),
            Diagnostic::bad_input(
                "pyxis needs a command, and takes neither `--dev` nor `--writable-env`"
            )
            .hint("give `--runtime apptainer`, if the cluster has it")
        );
        let hidden: Vec<_> = host_only_patterns()
            .filter(|pattern| !env.iter().any(|(name, _)| matches_any(name, pattern)))
            .map(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => format!("${{!{prefix}@}}"),
                None => pattern.into(),
            })
            .collect();
        writeln!(script, "\n# Nothing of the host's Python or compilers gets in.")?;
        for names in hidden.chunks(8) {
            writeln!(script, "unset {}", names.join(" "))?;
        }
        writeln!(
            script,
            "export PYTHONNOUSERSITE=1 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility"
        )?;
        export_defaults(script, &site.env)?;
        for (name, value) in env {
            if let Some(value) = value {
                writeln!(script, "export {name}={}", quote_if_needed(value))?;
            }
        }
        writeln!(script, "\ncaches=$disk/imgbuild-$SLURM_JOB_ID-caches")?;
        writeln!(script, "on_each_node mkdir -m 700 -p \"$caches\"")?;
        for (name, folder) in CACHE_VARIABLES {
            writeln!(script, "export {name}=$caches/{folder}")?;
        }
        writeln!(
            script,
            r#"
export MASTER_ADDR=$HOSTNAME MASTER_PORT=29500
as_rank='gpus=$(echo "$CUDA_VISIBLE_DEVICES" | tr , "\n" | wc -l)
    export RANK=$SLURM_PROCID LOCAL_RANK=$((SLURM_LOCALID % gpus)) WORLD_SIZE=$SLURM_NTASKS; exec "$@"'"#
        )?;

        let mut mounts = String::from(r#""$PWD:$PWD,$caches:$caches""#);
        for Bind { source, target, is_read_only } in Bind::from_site(site).iter().chain(binds) {
            let reserved = [',', ':', ' ', '\n'];
            let source = path_as_str(source, &reserved)?;
            let target = path_as_str(target, &reserved)?;
            let mode = if *is_read_only { ":ro" } else { "" };
            mounts += &quote_if_needed(&format!(",{source}:{target}{mode}"));
        }
        let mut options = String::new();
        for option in site.runtime_options.iter().chain(runtime_options) {
            write!(options, " {}", quote_if_needed(option))?;
        }
        if !env.is_empty() {
            // Without this option, the image's own values would win.
            let names: Vec<_> = env.iter().map(|(name, _)| name.as_str()).collect();
            write!(
                options,
                " {}",
                quote_if_needed(&format!("--container-env={}", names.join(",")))
            )?;
        }
        Ok(format!(
            r#"--container-image="$image" --container-workdir="$PWD"{LINE_CONTINUATION}--container-mounts={mounts}{options}{LINE_CONTINUATION}sh -c "$as_rank" -"#
        ))
    }
}

/// Writes an `export` for each variable. A variable that is already set keeps its value.
fn export_defaults(script: &mut String, env: &BTreeMap<Text, String>) -> std::fmt::Result {
    for (name, value) in env {
        writeln!(script, "export {name}=${{{name}-{}}}", quote_if_needed(value))?;
    }
    Ok(())
}

/// Refuses an option with characters that a scheduler's directive lines have no way to escape.
fn check_directive(option: &str) -> Result<&str, Diagnostic> {
    if option.contains(|c: char| c.is_control() || c == '"' || c == '\\') {
        return Err(Diagnostic::bad_input(format!("a batch script cannot hold the option `{}`", option.escape_debug()))
            .hint("leave out its quotes, backslashes and line breaks, or give it when you submit the script"));
    }
    Ok(option)
}
