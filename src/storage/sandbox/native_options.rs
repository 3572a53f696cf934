//! Replaces `-march=native` and its kind as a compiler starts, so that the build machine's CPU does
//! not decide what an image holds or where it runs.
//!
//! The option may come from any build system, so only the compiler's own arguments show it for sure.

use std::ffi::CStr;

use bstr::ByteSlice;

use super::system_call::SystemCall;
use crate::base::image_path::split;

/// A compiler has one of these between the dashes of its name, as `x86_64-linux-gnu-gcc-14` has.
const COMPILERS: [&str; 18] = [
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

pub struct NativeOption {
    pub text: &'static str,
    /// It is not if the calling program has it in read-only memory.
    pub is_replaced: bool,
}

/// Replaces the options in a call of `execve`, and returns those that it found.
pub fn replace(call: &SystemCall) -> Vec<NativeOption> {
    let [program, arguments, ..] = call.arguments;
    let Some(memory) = call.memory() else { return Vec::new() };
    if !memory.string(program).is_some_and(|path| is_compiler(&path)) {
        return Vec::new();
    }
    let replace_at = |address| {
        let argument = memory.string(address)?;
        let (text, replacement) =
            REPLACEMENTS.into_iter().find(|(option, _)| option.as_bytes() == argument)?;
        Some(NativeOption { text, is_replaced: memory.write_string(address, replacement) })
    };
    memory.pointers(arguments).filter_map(replace_at).collect()
}

fn is_compiler(path: &[u8]) -> bool {
    let (_, name) = split(path);
    name.split_str("-").any(|word| COMPILERS.iter().any(|compiler| compiler.as_bytes() == word))
}
