//! The files that enroot and pyxis look for in a bare squashfs, made from the OCI config.

use std::fmt::Write;

use anyhow::Result;

use super::apptainer::{exports, mount_points, start};
use crate::base::shell_quoting::{is_identifier, quote};
use crate::format::blob::Stack;
use crate::format::oci::Runtime;
use crate::format::tree::Entry;

/// The layer that goes on top of `stack`.
pub fn entries(runtime: &Runtime, stack: &Stack) -> Result<Vec<(Entry, Vec<u8>)>> {
    // enroot reads this file by lines, and fills in `${NAME}` from the host. `/etc/rc` sets the rest.
    let mut environment = String::new();
    let mut unfit = runtime.variables();
    for (name, value) in runtime.variables() {
        if is_identifier(&name) && !value.contains('\n') && !value.contains("${") {
            writeln!(environment, "{name}={value}")?;
            unfit.remove(&name);
        }
    }
    let mut rc = exports(&unfit)?;
    if !runtime.working_dir.is_empty() {
        writeln!(rc, "cd {} || exit", quote(&runtime.working_dir))?;
    }
    rc.push_str(&start(runtime));

    let mut entries = mount_points(&stack.tree);
    for (path, text) in
        [("etc/environment", environment), ("etc/fstab", String::new()), ("etc/rc", rc)]
    {
        entries.push((Entry::file(path, 0o644, text.as_bytes()), text.into()));
    }
    Ok(entries)
}
