//! Replaces `-march=native` and its kind as a compiler starts, so that the build machine's CPU does
//! not decide what an image holds or where it runs.
//!
//! The option may come from any build system, so only the compiler's own arguments show it for sure.

use std::ffi::CStr;

use anyhow::{Context, Result};
use bstr::ByteSlice;

use super::system_call::SystemCall;
use crate::base::image_path::split;

/// A compiler has one of these between the dashes of its name, as `x86_64-linux-gnu-gcc-14` has.
const COMPILERS: [&str; 20] = [
    "amdclang",
    "amdclang++",
    "c++",
    "cc",
    "clang",
    "clang++",
    "cpp",
    "f77",
    "f95",
    "flang",
    "g++",
    "gcc",
    "gfortran",
    "icc",
    "icpc",
    "icpx",
    "icx",
    "ifort",
    "ifx",
    "rustc",
];
/// Each replacement must fit in the place of its option. `-pipe` changes no output.
const REPLACEMENTS: [(&str, &CStr); 7] = [
    ("-march=native", c"-march=x86-64"),
    ("-mtune=native", c"-pipe"),
    ("-mcpu=native", c"-pipe"),
    ("-xHost", c"-msse2"),
    ("-xHOST", c"-msse2"),
    ("target-cpu=native", c"target-cpu=x86-64"),
    ("-Ctarget-cpu=native", c"-Ctarget-cpu=x86-64"),
];

/// Replaces the options in a call of `execve`, and returns those that it found.
pub fn replace(call: &SystemCall) -> Result<Vec<&'static str>> {
    let [program, arguments, ..] = call.arguments;
    let Some(memory) = call.memory() else { return Ok(Vec::new()) };
    if !memory.string(program).is_some_and(|path| is_compiler(&path)) {
        return Ok(Vec::new());
    }
    let arguments: Vec<_> = memory
        .pointers(arguments)
        .filter_map(|address| Some((address, memory.string(address)?)))
        .collect();
    // The last `-march` wins, and the user may have named a CPU before the project added its own.
    let names_cpu =
        arguments.iter().any(|(_, text)| text.starts_with(b"-march=") && text != b"-march=native");
    let mut found = Vec::new();
    for (address, argument) in &arguments {
        for (option, replacement) in
            REPLACEMENTS.into_iter().filter(|(option, _)| option.as_bytes() == argument)
        {
            match memory.write_string(*address, if names_cpu { c"-pipe" } else { replacement }) {
                // The process was killed while it was stopped.
                Err(_) if memory.string(*address).is_none() => {}
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                written => written.with_context(|| format!("cannot replace `{option}`"))?,
            }
            found.extend((!names_cpu).then_some(option));
        }
    }
    Ok(found)
}

fn is_compiler(path: &[u8]) -> bool {
    let (_, name) = split(path);
    name.split_str("-").any(|word| COMPILERS.iter().any(|compiler| compiler.as_bytes() == word))
}
