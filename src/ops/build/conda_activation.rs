//! What conda's `activate.d` scripts set. A runtime sources no script, so the finish step does, and the
//! variables go into the image's config.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::{Build, Progress};
use crate::recipe::plan::{Action, Step, StepId};
use crate::recipe::spec::CONDA_PREFIX;

/// Where the finish step leaves them.
const PATH: &str = "/usr/share/imgbuild/activated.json";
/// The shell's own, and what scripts keep in order to undo their work.
const UNWANTED: [&str; 6] = ["_", "CONDA_BACKUP_", "OLDPWD", "PWD", "SHLVL", "HOME"];

type Env = BTreeMap<String, String>;

/// conda's packages set themselves up in scripts that are written for bash.
pub fn shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

pub fn script() -> String {
    format!(
        r#"if [ -d {CONDA_PREFIX} ]; then
    export CONDA_PREFIX={CONDA_PREFIX}
    activate() {{ . "$activation"; }}
    for activation in {CONDA_PREFIX}/etc/conda/activate.d/*.sh; do [ -f "$activation" ] && activate; done
fi
"#
    )
}

/// Runs inside the sandbox. `env` is the image's.
pub fn record(env: &Env) -> Result<()> {
    let mut command = Command::new(shell());
    command.args(["-c", &format!("{{ {} }} >&2; exec cat /proc/self/environ", script())]);
    let output = command.env_clear().envs(env).stderr(Stdio::inherit()).output()?;
    ensure!(
        output.status.success(),
        "a script in `{CONDA_PREFIX}/etc/conda/activate.d` ended the shell"
    );
    let all = String::from_utf8_lossy(&output.stdout);
    let is_unwanted = |name: &str| {
        UNWANTED.iter().any(|unwanted| {
            name == *unwanted || unwanted.ends_with('_') && name.starts_with(unwanted)
        })
    };
    let pairs = all.split('\0').filter_map(|entry| entry.split_once('='));
    let changed = pairs.filter(|(name, value)| {
        !is_unwanted(name) && env.get(*name).is_none_or(|old| old != value)
    });
    fs_err::create_dir_all(Path::new(PATH).with_file_name(""))?;
    Ok(fs_err::write(PATH, serde_json::to_vec_pretty(&changed.collect::<BTreeMap<_, _>>())?)?)
}

impl Build<'_> {
    /// `env` with what activation changes in the image whose steps are `stack`. A layer's own value wins.
    pub(super) fn activated(
        &self,
        env: &Env,
        stack: &[StepId],
        progress: &Progress,
    ) -> Result<Env> {
        let mut env = env.clone();
        let finish = stack.last().map(|&id| (id, &self.plan.steps[id]));
        let Some((id, step @ Step { action: Action::Finish { activates: true, .. }, .. })) = finish
        else {
            return Ok(env);
        };
        let json = self.context.store.stack(&progress.output(id).blobs)?.read(PATH)?;
        let changed: Env =
            json.map(|json| serde_json::from_slice(&json)).transpose()?.unwrap_or_default();
        let variant = &self.variant_of(step).variant;
        env.extend(changed.into_iter().filter(|(name, _)| !variant.sets(name)));
        Ok(env)
    }
}
