//! The GPUs of this machine. They choose what to pull and to run, and never what to build.

use std::path::Path;
use std::process::Command;

use crate::base::target::Target;
use crate::system::host;

const AMD_NODES: &str = "/sys/devices/virtual/kfd/kfd/topology/nodes";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// Intel's Data Center GPU Max.
const PONTE_VECCHIO: [(&str, &str); 2] = [("vendor", "0x8086"), ("device", "0x0bd6")];

/// Each kind once.
pub fn detect() -> Vec<Target> {
    let mut targets = devices();
    let mut seen = std::collections::BTreeSet::new();
    targets.retain(|it| seen.insert(it.clone()));
    targets
}

pub fn devices() -> Vec<Target> {
    let read = |folder: &Path, file| std::fs::read_to_string(folder.join(file)).unwrap_or_default();
    let folders = |parent: &'static str| {
        host::list(Path::new(parent))
            .unwrap_or_default()
            .into_iter()
            .map(move |it| Path::new(parent).join(it))
    };
    let amd = folders(AMD_NODES).filter_map(|node| amd_target(&read(&node, "properties")));
    let is_pvc = |device: &std::path::PathBuf| {
        PONTE_VECCHIO.iter().all(|(file, id)| read(device, file).trim() == *id)
    };
    let intel = folders(PCI_DEVICES).filter(is_pvc).filter_map(|_| "pvc".parse().ok());
    // The kernel's files do not give the compute capability, and a static program cannot load NVML.
    let asked = Command::new("nvidia-smi")
        .args(["--query-gpu=compute_cap", "--format=csv,noheader"])
        .output();
    let capabilities =
        asked.map(|it| String::from_utf8_lossy(&it.stdout).into_owned()).unwrap_or_default();

    capabilities.lines().filter_map(|it| it.parse().ok()).chain(amd).chain(intel).collect()
}

/// The version is 10000 times the major, 100 times the minor, and the stepping. A CPU's is 0.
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
    fn a_node_s_version_names_its_target() {
        for (version, target) in [(90_010, Some("gfx90a")), (110_501, Some("gfx1151")), (0, None)] {
            let found =
                super::amd_target(&format!("simd_count 440\ngfx_target_version {version}\n"));
            assert_eq!(found.map(|it| it.to_string()).as_deref(), target);
        }
    }
}
