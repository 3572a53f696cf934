//! Checks what GPU runtimes need around them: no second copy, and for Triton a C compiler.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use crate::base::image_path::split;
use crate::image::Files;
use crate::recipe::spec::Check;

const RUNTIMES: [&str; 6] =
    ["libamdhip64", "libcudart", "libhsa-runtime64", "libnccl", "librccl", "libze_loader"];

/// `first_users` maps each library to the first binary that loads it.
pub fn check_copies(files: &Files, first_users: &BTreeMap<BString, &BStr>) -> Vec<Finding> {
    RUNTIMES.into_iter().filter_map(|runtime| check_runtime(files, first_users, runtime)).collect()
}

fn check_runtime(
    files: &Files,
    first_users: &BTreeMap<BString, &BStr>,
    runtime: &str,
) -> Option<Finding> {
    let mut copies: Vec<_> =
        first_users.iter().filter(|(path, _)| is_copy(path, runtime)).collect();
    // The copies that something loads come first. Hard links to one file count once.
    copies.sort_by_key(|(path, user)| path == user);
    let mut seen = BTreeSet::new();
    copies.retain(|(path, _)| files.tree.get(path).is_some_and(|node| seen.insert(node.origin)));
    let (second_copy, _) = copies.get(1)?;
    let uses: Vec<_> = copies
        .iter()
        .map(|(path, user)| {
            if path == user {
                format!("nothing loads `/{path}`")
            } else {
                format!("`/{user}` loads `/{path}`")
            }
        })
        .collect();
    Some(Finding::new(
        files,
        Level::Warning,
        Check::RuntimeCopies,
        second_copy.as_bstr(),
        format!("is one of {} copies of {runtime}: {}", copies.len(), uses.join("; ")),
        "keep one, or make the others links to it; a process that loads two may crash",
    ))
}

fn is_copy(path: &[u8], runtime: &str) -> bool {
    let (folder, name) = split(path);
    // CUDA's runtime is made to be linked into each library, so a wheel's private copy does no harm.
    if runtime == "libcudart" && folder.ends_with(b".libs") {
        return false;
    }
    // Wheels put a hash into the name: `libcudart-d0da41ae.so.12` is a copy, and `libnccl-net.so` is not.
    name.strip_prefix(runtime.as_bytes())
        .and_then(|rest| rest.split_once_str(".so"))
        .is_some_and(|(tag, _)| tag.iter().skip(1).all(u8::is_ascii_hexdigit))
}

pub fn check_triton_compiler(files: &Files) -> Option<Finding> {
    let triton = files.binaries.keys().find(|path| path.contains_str("/triton/_C/libtriton"))?;
    let is_installed = |program: &str| files.find_program(program).is_some();
    let has_compiler = match files.env.get("CC") {
        Some(compiler) => is_installed(compiler),
        None => is_installed("gcc") || is_installed("clang"),
    };
    if has_compiler {
        return None;
    }
    Some(Finding::new(
        files,
        Level::Warning,
        Check::NoCompiler,
        triton.as_bstr(),
        "is Triton, which needs a C compiler when it runs, and there is none",
        "add `gcc` and `libc6-dev` to `deb`, or `torch.compile` and Triton's kernels will fail",
    ))
}
