//! The environment of what has no OCI config to state it.

use std::collections::BTreeMap;
use std::path::Path;

use bstr::ByteSlice;

use crate::base::image_path::join;
use crate::base::shell_quoting::is_identifier;
use crate::image::Files;
use crate::recipe::spec::DEFAULT_PATH;
use crate::system::host;

type Env = BTreeMap<String, String>;

const APPTAINER_SCRIPTS: &str = ".singularity.d/env";
/// From here on they are Apptainer's own, and full of conditions.
const FIRST_OF_APPTAINER: &str = "94";
/// A value that doubles on every line would otherwise fill the memory.
const LONGEST_VALUE: usize = 1 << 16;

/// This user's, with `folder` activated.
pub fn on_host(folder: &Path) -> Env {
    let variables = ["CC", "LD_LIBRARY_PATH", "PATH"].into_iter();
    let mut env: Env =
        variables.filter_map(|it| Some((it.into(), host::text_variable(it)?))).collect();
    let path = env.entry("PATH".into()).or_default();
    *path = format!("{}:{path}", folder.join("bin").display());
    env
}

/// What the plain assignments in enroot's and Apptainer's start-up files give. Nothing is run.
pub fn of_scripts(subject: &Files) -> Env {
    let names =
        subject.tree.follow(APPTAINER_SCRIPTS).into_iter().flat_map(|it| it.children.keys());
    let scripts = names.filter(|name| name.ends_with(b".sh") && **name < FIRST_OF_APPTAINER);
    let mut scripts: Vec<_> =
        scripts.map(|name| join(APPTAINER_SCRIPTS.as_bytes(), name)).collect();
    if scripts.is_empty() {
        scripts.push("etc/environment".into());
    }
    let mut env = Env::from([("PATH".into(), DEFAULT_PATH.into())]);
    for script in scripts {
        subject.text(script).to_str_lossy().lines().for_each(|line| assign(&mut env, line));
    }
    env
}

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
        if expanded.len() > LONGEST_VALUE {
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
