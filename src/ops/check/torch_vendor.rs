//! Checks that torch was built for the target's vendor. No other check would notice a torch for the
//! CPU: it imports without an error, and has no GPU code to inspect.

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use super::library_search::Process;
use crate::base::image_path::{is_inside, join, split};
use crate::base::target::{GpuCode, Target, Vendor};
use crate::image::Files;
use crate::recipe::spec::Check;

/// The prefix of the name of each back end's library.
const BACK_ENDS: [(&str, Vendor); 3] = [
    ("libtorch_cuda", Vendor::Cuda),
    ("libtorch_hip", Vendor::Rocm),
    ("libtorch_xpu", Vendor::Xpu),
];
/// Intel's extension, which brings its GPUs to a torch that lacks them.
const INTEL_EXTENSION: &str = "libintel-ext-pt-gpu";

pub struct Torch {
    /// The path of its module `_C`.
    module: BString,
    /// The vendors for which it has a back end.
    vendors: Vec<Vendor>,
    /// Whether its libraries were all read, and none has any GPU code.
    has_no_kernels: bool,
    /// Whether it belongs to the first Python on `PATH`.
    is_default: bool,
}

impl Torch {
    /// Describes the torch whose `module` has been imported by `process`.
    pub fn new(files: &Files, module: &BStr, process: &Process) -> Self {
        let (package, _) = split(module);
        let folder = join(package, b"lib");
        let own = files.names_in(&folder).map(|name| join(&folder, name));
        // conda and Debian keep the libraries outside the package.
        let loaded = process.objects().map(|object| object.path.clone());
        let missing = process.missing.iter().map(|library| library.name.clone());

        let mut vendors = Vec::new();
        let mut has_no_kernels = true;
        for path in own.chain(loaded).chain(missing) {
            let (_, name) = split(&path);
            if !name.starts_with(b"libtorch") || !name.contains_str(".so") {
                continue;
            }
            let back_end = BACK_ENDS.iter().find(|(prefix, _)| name.starts_with(prefix.as_bytes()));
            vendors.extend(back_end.map(|(_, vendor)| *vendor));
            let binary_info =
                files.find_file(&path).and_then(|real| files.binary_info(real.as_bstr()));
            let Some(binary_info) = binary_info else {
                has_no_kernels = false;
                continue;
            };
            vendors.extend(binary_info.codes().into_iter().filter_map(GpuCode::vendor));
            has_no_kernels &= binary_info.units.is_empty()
                && binary_info.damage.is_none()
                && !binary_info.is_opaque;
        }
        let is_intel_extension =
            |path: &BString| split(path).1.starts_with(INTEL_EXTENSION.as_bytes());
        if files.binaries.keys().any(is_intel_extension) {
            vendors.push(Vendor::Xpu);
        }
        let is_default = python_prefix(files).is_some_and(|prefix| is_inside(module, &prefix));
        Self { module: module.into(), vendors, has_no_kernels, is_default }
    }

    /// Says why this torch cannot use `target`. Whether its kernels are for that very GPU is checked
    /// along with all other GPU code.
    fn problem(&self, target: &Target) -> Option<String> {
        let vendor = target.vendor();
        if !self.vendors.contains(&vendor) {
            let built_for =
                self.vendors.first().map_or("the CPU only", |other| describe_gpus(*other));
            return Some(format!("is a torch for {built_for}, so it cannot use {target}"));
        }
        // Intel's code has forms that imgbuild does not recognise.
        if self.has_no_kernels && vendor != Vendor::Xpu {
            return Some(format!("is a torch with no GPU code, so it cannot use {target}"));
        }
        None
    }
}

pub fn is_torch_library(name: &[u8]) -> bool {
    name.starts_with(b"libtorch") || name.starts_with(b"libc10")
}

pub fn check(files: &Files, torches: &[Torch], target: &Target) -> Vec<Finding> {
    let any_works = torches.iter().any(|torch| torch.problem(target).is_none());
    let mut findings = Vec::new();
    for torch in torches {
        let Some(message) = torch.problem(target) else { continue };
        // A base image may have a torch in an environment that is no longer used.
        let level = if any_works && !torch.is_default { Level::Warning } else { Level::Error };
        let module = torch.module.as_bstr();
        let (package, _) = split(module);
        let finding =
            Finding::new(files, level, Check::GpuCode, module, message, remedy(target.vendor()));
        findings.push(Finding { path: format!("/{package}"), ..finding });
    }
    findings
}

/// The folder above the first one on `PATH` that has a Python.
fn python_prefix(files: &Files) -> Option<BString> {
    let has_python = |folder: &BString| files.find_file(&join(folder, b"python3")).is_some();
    let folder = files.search_path("PATH").into_iter().find(has_python)?;
    Some(split(&folder).0.into())
}

fn describe_gpus(vendor: Vendor) -> &'static str {
    match vendor {
        Vendor::Cuda => "NVIDIA's GPUs",
        Vendor::Rocm => "AMD's GPUs",
        Vendor::Xpu => "Intel's GPUs",
    }
}

fn remedy(vendor: Vendor) -> String {
    let build = match vendor {
        Vendor::Cuda => {
            "for CUDA: the `pytorch` layer, PyPI's `torch` or conda's `pytorch=*=cuda*`"
        }
        Vendor::Rocm => "for ROCm: the `pytorch` layer, or a `+rocm` wheel from PyTorch's index",
        Vendor::Xpu => "for XPU: the `pytorch` layer, or a `+xpu` wheel from PyTorch's index",
    };
    format!("take a build {build}; if torch is meant to stay on the CPU, waive this")
}
