//! The part of a batch script that does for pyxis what `imgbuild run` does for other runtimes.

use std::fmt::Write;

use anyhow::{Result, ensure};

use super::{BatchJob, export_defaults};
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::quote_if_needed;
use crate::ops::launch::bind::path_as_str;
use crate::ops::launch::environment::{CACHE_VARIABLES, host_only_patterns, matches_any};
use crate::ops::launch::{Bind, LINE_CONTINUATION, LaunchRequest, WritableEnv};

impl BatchJob<'_> {
    /// Does in the script what `imgbuild run` would, and returns srun's words up to the command.
    pub(super) fn write_pyxis_setup(&self, script: &mut String) -> Result<String> {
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
        writeln!(script, "\non_each_node mkdir -m 700 -p \"$caches\"")?;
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
