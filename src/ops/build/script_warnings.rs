//! Warns of what a layer's script asked for and the image will not have.

use anyhow::Result;
use bstr::ByteSlice;

use crate::base::diagnostic::quoted_list;
use crate::format::tree::{Entry, Kind};
use crate::storage::sandbox::Sandbox;
use crate::storage::scratch::path_in;

/// Linux allows no longer list of names.
const MAX_ATTRIBUTE_LIST_SIZE: usize = 64 << 10;

pub fn native_options(label: &str, sandbox: &Sandbox) -> Result<Option<String>> {
    let Some(options) = sandbox.native_options()? else {
        return Ok(Some(format!(
            "this machine does not allow ptrace, so imgbuild cannot replace `-march=native` in `{label}`. \
             If the script uses that option, build on another machine"
        )));
    };
    Ok((!options.is_empty()).then(|| {
        format!(
            "`{label}` gave a compiler {}, which would tie the image to this machine's CPU. \
             imgbuild compiles for any x86-64 CPU instead. For faster code, or if the code needs AVX, \
             have the build name the CPUs that will run it, as with `-march=x86-64-v3`",
            quoted_list(&options)
        )
    }))
}

/// `written` are the entries of the sandbox's upper folder.
pub fn lost_attributes(label: &str, sandbox: &Sandbox, written: &[Entry]) -> Option<String> {
    let root = sandbox.written_files();
    let mut buffer = vec![0; MAX_ATTRIBUTE_LIST_SIZE];
    let mut lost = written.iter().filter(|entry| {
        // A file system that cannot list attributes has none.
        matches!(entry.kind, Kind::File { .. } | Kind::Directory)
            && rustix::fs::llistxattr(path_in(&root, &entry.path), &mut buffer[..])
                .is_ok_and(|size| buffer[..size].split_str("\0").any(is_set_by_script))
    });
    let first = lost.next()?;
    let others = match lost.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Some(format!(
        "`{label}` set capabilities or other extended attributes on `/{}`{others}, and an image \
         keeps none. Grant a capability when the image runs, as with Apptainer's `--add-caps`",
        first.path
    ))
}

/// The host may add attributes too, such as security labels and inherited ACLs.
fn is_set_by_script(name: &[u8]) -> bool {
    name == b"security.capability"
        || name.starts_with(b"user.") && !name.starts_with(b"user.overlay.")
}
