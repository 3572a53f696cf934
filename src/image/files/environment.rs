//! Works out the environment variables of a folder or an image that has no OCI config to state them.

use std::collections::BTreeMap;
use std::path::Path;

use bstr::ByteSlice;

use super::Files;
use crate::base::image_path::join;
use crate::base::shell_quoting::is_identifier;
use crate::recipe::spec::DEFAULT_PATH;
use crate::system::host;

type Env = BTreeMap<String, String>;

const APPTAINER_SCRIPTS: &str = ".singularity.d/env";
/// The scripts from this number on are Apptainer's own, and are full of conditions.
const FIRST_BUILT_IN_SCRIPT: &str = "94";
/// A value that doubles on every line would otherwise fill the memory.
const MAX_VALUE_LENGTH: usize = 1 << 16;

/// This user's environment, with the `bin` of `folder` first on `PATH`.
pub fn from_host(folder: &Path) -> Env {
    let mut env: Env = ["CC", "LD_LIBRARY_PATH", "PATH"]
        .into_iter()
        .filter_map(|name| Some((name.into(), host::text_variable(name)?)))
        .collect();
    let path = env.entry("PATH".into()).or_default();
    *path = format!("{}:{path}", folder.join("bin").display());
    env
}

/// The environment that the plain assignments in enroot's and Apptainer's start-up scripts give.
/// Nothing is run.
pub fn from_startup_scripts(files: &Files) -> Env {
    let folder = APPTAINER_SCRIPTS.as_bytes();
    let mut scripts: Vec<_> = files
        .names_in(folder)
        .filter(|name| name.ends_with(b".sh") && **name < FIRST_BUILT_IN_SCRIPT)
        .map(|name| join(folder, name))
        .collect();
    if scripts.is_empty() {
        scripts.push("etc/environment".into());
    }
    let mut env = Env::from([("PATH".into(), DEFAULT_PATH.into())]);
    for script in scripts {
        for line in files.read_or_empty(script).to_str_lossy().lines() {
            assign(&mut env, line);
        }
    }
    env
}

/// Applies `line` if it is an assignment, and expands `$NAME`, `${NAME}` and `${NAME:-DEFAULT}` in it.
fn assign(env: &mut Env, line: &str) {
    let line = line.trim().trim_start_matches("export ");
    let Some((name, value)) = line.split_once('=').filter(|(name, _)| is_identifier(name)) else {
        return;
    };
    let value = value.split([';', '#']).next().unwrap_or_default().trim().replace(['"', '\''], "");
    let mut pieces = value.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let (reference, rest) = match piece.strip_prefix('{') {
            Some(braced) => braced.split_once('}').unwrap_or((braced, "")),
            None => piece.split_at(piece.find(|c| !is_in_name(c)).unwrap_or(piece.len())),
        };
        let (variable, default) = reference.split_once(":-").unwrap_or((reference, ""));
        expanded.extend([env.get(variable).map_or(default, String::as_str), rest]);
        if expanded.len() > MAX_VALUE_LENGTH {
            return;
        }
    }
    env.insert(name.into(), expanded);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn assignments_are_read_as_people_and_apptainer_write_them() {
        let mut env = Env::new();
        for line in [
            r#"export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-"/usr/local/cuda/lib64"}""#,
            "    MPI=/opt/mpi # the stack",
            "export LD_LIBRARY_PATH=$MPI/lib:${LD_LIBRARY_PATH}",
            "if [ $a = b ]; then",
        ] {
            assign(&mut env, line);
        }
        assert_eq!(env["LD_LIBRARY_PATH"], "/opt/mpi/lib:/usr/local/cuda/lib64");
        assert_eq!(env.len(), 2);
    }
}
