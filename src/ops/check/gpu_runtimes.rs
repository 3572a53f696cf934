//! What GPU runtimes need around them: no rival copy, and for Triton a C compiler.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use crate::base::image_path::split;
use crate::image::Files;
use crate::recipe::spec::Check;

const RUNTIMES: [&str; 6] =
    ["libamdhip64", "libcudart", "libhsa-runtime64", "libnccl", "librccl", "libze_loader"];

/// `loaded` gives for each library the first thing that loads it.
pub fn copies(subject: &Files, loaded: &BTreeMap<BString, &BStr>) -> Vec<Finding> {
    let finding = |runtime: &str| {
        // Wheels put a hash into the name: `libcudart-d0da41ae.so.12`, and not `libnccl-net.so`.
        let is_copy = |path: &&BString| {
            let rest = split(path).1.strip_prefix(runtime.as_bytes());
            let tag = rest.and_then(|it| it.split_once_str(".so")).map(|it| it.0);
            tag.is_some_and(|tag| tag.iter().skip(1).all(u8::is_ascii_hexdigit))
        };
        let mut files = BTreeSet::new();
        let mut copies: Vec<_> = loaded.iter().filter(|(path, _)| is_copy(path)).collect();
        // CUDA's runtime is made to be linked into each library, so a wheel's private copy is no rival.
        copies.retain(|(path, _)| runtime != "libcudart" || !split(path).0.ends_with(b".libs"));
        copies.sort_by_key(|(path, user)| path == user);
        copies.retain(|(path, _)| subject.tree.get(path).is_some_and(|it| files.insert(it.origin)));
        let described = copies.iter().map(|(path, user)| {
            if path == user {
                format!("nothing loads `/{path}`")
            } else {
                format!("`/{user}` loads `/{path}`")
            }
        });
        let message = format!(
            "is one of {} copies of {runtime}: {}",
            copies.len(),
            Vec::from_iter(described).join("; ")
        );
        let remedy = "keep one, or make the others links to it; a process that loads two may crash";
        Some(
            subject
                .finding(Level::Warning, Check::RuntimeCopies, copies.get(1)?.0.as_bstr())
                .says(message, remedy),
        )
    };
    RUNTIMES.into_iter().filter_map(finding).collect()
}

pub fn triton_without_compiler(subject: &Files) -> Option<Finding> {
    let triton = subject.binaries.keys().find(|path| path.contains_str("/triton/_C/libtriton"))?;
    let named = subject.env.get("CC").map(String::as_str);
    let mut compilers = named.map_or(vec!["gcc", "clang"], |it| vec![it]).into_iter();
    compilers.all(|name| subject.find_program(name).is_none()).then(|| {
        subject.finding(Level::Warning, Check::NoCompiler, triton.as_bstr()).says(
            "is Triton, which needs a C compiler when it runs, and there is none",
            "add `gcc` and `libc6-dev` to `deb`, or `torch.compile` and Triton's kernels will fail",
        )
    })
}
