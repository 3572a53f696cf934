//! The GPUs of this machine. They choose what to pull and to run, and never what to build.

use std::path::Path;
use std::process::Command;

use crate::base::target::Target;
use crate::system::host;

const AMD_NODES: &str = "/sys/devices/virtual/kfd/kfd/topology/nodes";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// The PCI ids of Intel's Data Center GPU Max.
const PONTE_VECCHIO: [(&str, &str); 2] = [("vendor", "0x8086"), ("device", "0x0bd6")];

/// Lists each kind of GPU in this machine once.
pub fn detect() -> Vec<Target> {
    let mut targets = devices();
    let mut seen = std::collections::BTreeSet::new();
    targets.retain(|target| seen.insert(target.clone()));
    targets
}

/// Lists every GPU in this machine.
pub fn devices() -> Vec<Target> {
    let read = |folder: &Path, file| std::fs::read_to_string(folder.join(file)).unwrap_or_default();
    let folders = |parent: &'static str| {
        host::list(Path::new(parent))
            .unwrap_or_default()
            .into_iter()
            .map(move |name| Path::new(parent).join(name))
    };
    let amd = folders(AMD_NODES).filter_map(|node| amd_target(&read(&node, "properties")));
    let is_pvc = |device: &std::path::PathBuf| {
        PONTE_VECCHIO.iter().all(|(file, id)| read(device, file).trim() == *id)
    };
    let intel = folders(PCI_DEVICES).filter(is_pvc).filter_map(|_| "pvc".parse().ok());
    // The kernel's files do not give the compute capability, and a static program cannot load NVML.
    let output = Command::new("nvidia-smi")
        .args(["--query-gpu=compute_cap", "--format=csv,noheader"])
        .output();
    let capabilities = output
        .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
        .unwrap_or_default();

    capabilities.lines().filter_map(|line| line.parse().ok()).chain(amd).chain(intel).collect()
}

/// Reads the target from a KFD node's properties. The version there is 10000 times the major
/// version, plus 100 times the minor, plus the stepping. A CPU has version 0.
fn amd_target(properties: &str) -> Option<Target> {
    let version: u32 = properties
        .lines()
        .find_map(|line| line.strip_prefix("gfx_target_version "))?
        .parse()
        .ok()?;
    format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100).parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_kfd_version_names_its_target() {
        for (version, target) in [(90_010, Some("gfx90a")), (110_501, Some("gfx1151")), (0, None)] {
            let found =
                super::amd_target(&format!("simd_count 440\ngfx_target_version {version}\n"));
            assert_eq!(found.map(|target| target.to_string()).as_deref(), target);
        }
    }
}
