//! Records the variables that conda's `activate.d` scripts set. A container runtime sources no script, so
//! the finish step does, and the variables go into the image's config.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use super::{Build, StepResults};
use crate::recipe::plan::{Action, StepId};
use crate::recipe::spec::CONDA_PREFIX;

/// The file in which the finish step leaves the variables.
const RECORD_PATH: &str = "/usr/share/imgbuild/activated.json";
/// The shell sets these itself.
const SHELL_VARIABLES: [&str; 4] = ["HOME", "OLDPWD", "PWD", "SHLVL"];
/// Scripts keep old values under these prefixes, in order to undo their work.
const PRIVATE_PREFIXES: [&str; 2] = ["_", "CONDA_BACKUP_"];

type Env = BTreeMap<String, String>;

/// conda's packages set themselves up in scripts that are written for bash.
pub fn shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

/// Shell code that sources the activation scripts.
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

/// Records how activation changes the image's variables `env`. It runs inside the sandbox.
pub fn record(env: &Env) -> Result<()> {
    let mut command = Command::new(shell());
    command.args(["-c", &format!("{{ {} }} >&2; exec cat /proc/self/environ", script())]);
    let output = command.env_clear().envs(env).stderr(Stdio::inherit()).output()?;
    ensure!(
        output.status.success(),
        "a script in `{CONDA_PREFIX}/etc/conda/activate.d` ended the shell"
    );
    let environ = String::from_utf8_lossy(&output.stdout);
    let changed: BTreeMap<_, _> = environ
        .split('\0')
        .filter_map(|entry| entry.split_once('='))
        .filter(|(name, value)| !is_private(name) && env.get(*name).is_none_or(|old| old != value))
        .collect();
    fs_err::create_dir_all(Path::new(RECORD_PATH).with_file_name(""))?;
    Ok(fs_err::write(RECORD_PATH, serde_json::to_vec_pretty(&changed)?)?)
}

fn is_private(name: &str) -> bool {
    SHELL_VARIABLES.contains(&name)
        || PRIVATE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

impl Build<'_> {
    /// Returns `env` as activation changes it in the image whose steps are `stack`. A layer's own value wins.
    pub(super) fn activated_env(
        &self,
        env: &Env,
        stack: &[StepId],
        step_results: &StepResults,
    ) -> Result<Env> {
        let mut env = env.clone();
        let Some(&top) = stack.last() else { return Ok(env) };
        let step = &self.plan.steps[top];
        if !matches!(step.action, Action::Finish { activates: true, .. }) {
            return Ok(env);
        }
        let files = self.context.store.stack(&step_results.output(top).blobs)?;
        let Some(json) = files.read(RECORD_PATH)? else { return Ok(env) };
        let changed: Env = serde_json::from_slice(&json)?;
        let variant = &self.variant_of(step).variant;
        env.extend(changed.into_iter().filter(|(name, _)| !variant.replaces_variable(name)));
        Ok(env)
    }
}
