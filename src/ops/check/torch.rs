//! Whether torch was built for the target's vendor. One for the CPU imports without a fault, and has
//! no GPU code that could be found wanting.

use bstr::{BStr, BString, ByteSlice};

use super::finding::{Finding, Level};
use super::loader::Process;
use crate::base::image_path::{is_inside, join, split};
use crate::base::target::{Code, Target, Vendor};
use crate::image::Files;
use crate::recipe::spec::Check;

/// How the name of each back end's library starts.
const BACK_ENDS: [(&str, Vendor); 3] = [
    ("libtorch_cuda", Vendor::Cuda),
    ("libtorch_hip", Vendor::Rocm),
    ("libtorch_xpu", Vendor::Xpu),
];
/// Intel's extension, which brings its GPUs to a torch that lacks them.
const INTEL_EXTENSION: &str = "libintel-ext-pt-gpu";

pub struct Torch {
    /// Its module `_C`.
    module: BString,
    /// The vendors for which it has a back end.
    vendors: Vec<Vendor>,
    /// Whether its libraries were all read, and none has any GPU code.
    lacks_kernels: bool,
    /// Whether it belongs to the first Python on `PATH`.
    is_default: bool,
}

impl Torch {
    /// `process` has imported `module`.
    pub fn new(subject: &Files, module: &BStr, process: &Process) -> Self {
        let folder = join(split(module).0, b"lib");
        let own = subject.tree.follow(&folder).into_iter().flat_map(|node| node.children.keys());
        let own = own.map(|name| join(&folder, name));
        // conda and Debian keep the libraries outside the package.
        let loaded = process.objects.iter().map(|(object, _)| object.path.clone());
        let missing = process.missing.iter().map(|(_, name)| name.clone());

        let mut vendors = Vec::new();
        let mut lacks_kernels = true;
        for path in own.chain(loaded).chain(missing) {
            let name = split(&path).1;
            if !name.starts_with(b"libtorch") || !name.contains_str(".so") {
                continue;
            }
            let back_end = BACK_ENDS.iter().find(|(start, _)| name.starts_with(start.as_bytes()));
            vendors.extend(back_end.map(|(_, vendor)| *vendor));
            let facts = subject.find_file(&path).and_then(|real| subject.facts(real.as_bstr()));
            let codes = facts.iter().flat_map(|facts| facts.codes());
            vendors.extend(codes.filter_map(Code::vendor));
            lacks_kernels &= facts.is_some_and(|facts| {
                facts.units.is_empty() && facts.damage.is_none() && !facts.is_opaque
            });
        }
        let is_intel_extension =
            |path: &BString| split(path).1.starts_with(INTEL_EXTENSION.as_bytes());
        if subject.binaries.keys().any(is_intel_extension) {
            vendors.push(Vendor::Xpu);
        }
        let is_default = python_prefix(subject).is_some_and(|prefix| is_inside(module, &prefix));
        Self { module: module.into(), vendors, lacks_kernels, is_default }
    }

    /// What keeps it off `target`. Whether its kernels are for that very GPU is judged with all others.
    fn fault(&self, target: &Target) -> Option<String> {
        let vendor = target.vendor();
        if self.vendors.contains(&vendor) {
            // Intel's code has forms that imgbuild does not see.
            return (self.lacks_kernels && vendor != Vendor::Xpu)
                .then(|| format!("is a torch with no GPU code, so it cannot use {target}"));
        }
        let built_for = self.vendors.first().map_or("the CPU only", |other| gpus_of(*other));
        Some(format!("is a torch for {built_for}, so it cannot use {target}"))
    }
}

pub fn judge(subject: &Files, torches: &[Torch], target: &Target) -> Vec<Finding> {
    let is_served = torches.iter().any(|torch| torch.fault(target).is_none());
    let finding = |torch: &Torch| {
        let message = torch.fault(target)?;
        // A base may have a torch in an environment that the image has left behind.
        let level = if is_served && !torch.is_default { Level::Warning } else { Level::Error };
        let finding = subject.finding(level, Check::GpuCode, torch.module.as_bstr());
        let path = format!("/{}", split(&torch.module).0);
        Some(Finding { path, ..finding }.says(message, remedy(target.vendor())))
    };
    torches.iter().filter_map(finding).collect()
}

/// The folder above the first one on `PATH` that has a Python.
fn python_prefix(subject: &Files) -> Option<BString> {
    let has_python = |folder: &BString| subject.find_file(&join(folder, b"python3")).is_some();
    let folder = subject.folders_in("PATH").into_iter().find(has_python)?;
    Some(split(&folder).0.into())
}

fn gpus_of(vendor: Vendor) -> &'static str {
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
