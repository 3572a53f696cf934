//! conda's `__cuda` and `__glibc`, which come from the target and the base image, and never from the host.

use anyhow::Result;
use bstr::ByteSlice;

use super::{CUDA, GLIBC, LIBC_PATHS, NO_CUDA};
use crate::base::target::Vendor;
use crate::format::binary::glibc_minor;
use crate::format::blob::BlobStack;
use crate::ops::resolve::requirements;
use crate::recipe::lock::Request;
use crate::recipe::spec::{Ecosystem, Variant};

/// Whether a layer requires a CPU build of the conda package that `constraint` is about.
pub(super) fn requires_cpu_build(variant: &Variant, constraint: &str) -> bool {
    let name = Ecosystem::Conda.package_name(constraint);
    requirements(variant, Ecosystem::Conda).any(|(_, requirement)| {
        Ecosystem::Conda.package_name(requirement) == name && requirement.contains("cpu")
    })
}

/// Returns the virtual package that tells conda which CUDA the target's driver runs.
pub(super) fn driver_package(variant: &Variant) -> String {
    let is_cuda = variant.target.as_ref().is_some_and(|target| target.vendor() == Vendor::Cuda);
    match variant.newest_runtime() {
        Some(release) if is_cuda => format!("{CUDA}{release}"),
        _ => format!("{NO_CUDA}1"),
    }
}

pub(super) fn requested_glibc(request: &Request) -> Option<&String> {
    request.present.iter().find(|name| name.starts_with(GLIBC))
}

/// Returns the virtual package `__glibc` for the release that `version` starts with.
pub(super) fn glibc_package(version: &[u8]) -> Option<String> {
    let mut numbers = version.split(|byte| !byte.is_ascii_digit()).map(ByteSlice::as_bstr);
    Some(format!("{GLIBC}{}.{}", numbers.next()?, numbers.next()?))
}

/// Returns the virtual package `__glibc` for the base image's C library.
pub(super) fn base_glibc(base: Option<&BlobStack>) -> Result<Option<String>> {
    let Some(base) = base else { return Ok(None) };
    for path in LIBC_PATHS {
        if let Some(libc) = base.read(path)? {
            return Ok(glibc_minor(&libc).map(|minor| format!("{GLIBC}2.{minor}")));
        }
    }
    Ok(None)
}
