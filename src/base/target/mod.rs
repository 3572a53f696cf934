//! GPU architectures, in their one canonical spelling.

mod build_variables;
mod compatibility;
mod spelling;

use std::fmt;

use serde::Serialize;

pub use compatibility::{Fit, GpuCode, Sm, gpus_named_in};

const AMD: &[&str] = &[
    "gfx803", "gfx900", "gfx902", "gfx904", "gfx906", "gfx908", "gfx909", "gfx90a", "gfx90c",
    "gfx940", "gfx941", "gfx942", "gfx950", "gfx1010", "gfx1011", "gfx1012", "gfx1013", "gfx1030",
    "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036", "gfx1100", "gfx1101",
    "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx1200", "gfx1201",
];
const NVIDIA: &[&str] = &[
    "sm_50", "sm_52", "sm_60", "sm_61", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90",
    "sm_90a", "sm_100", "sm_100a", "sm_100f", "sm_103", "sm_103a", "sm_103f", "sm_120", "sm_120a",
    "sm_120f",
];
const INTEL: &[&str] = &["pvc"];
const AMD_FEATURES: &[&str] = &["sramecc+", "sramecc-", "xnack+", "xnack-"];

/// Each entry has a processor, its version, and the Radeon cards that run its code under
/// `HSA_OVERRIDE_GFX_VERSION`. No Instinct card can run another's code.
const GFX_OVERRIDES: &[(&str, &str, &[&str])] = &[
    ("gfx1010", "10.1.0", &["gfx1011", "gfx1012"]),
    ("gfx1030", "10.3.0", &["gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"]),
    ("gfx1100", "11.0.0", &["gfx1101", "gfx1102", "gfx1103"]),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Rocm,
    Cuda,
    Xpu,
}

impl Vendor {
    pub const ALL: [Self; 3] = [Self::Rocm, Self::Cuda, Self::Xpu];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rocm => "rocm",
            Self::Cuda => "cuda",
            Self::Xpu => "xpu",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Target(String);

impl Target {
    /// Lists every known processor, without features.
    pub fn processors() -> impl Iterator<Item = &'static str> {
        AMD.iter().chain(NVIDIA).chain(INTEL).copied()
    }

    pub fn processor(&self) -> &str {
        self.0.split_once(':').map_or(&self.0, |(processor, _)| processor)
    }

    pub fn vendor(&self) -> Vendor {
        match self.processor() {
            processor if AMD.contains(&processor) => Vendor::Rocm,
            processor if NVIDIA.contains(&processor) => Vendor::Cuda,
            _ => Vendor::Xpu,
        }
    }

    /// Whether keys under `[when.SELF]` apply to `other`: a bare processor covers all its features.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.split(':').all(|part| other.0.split(':').any(|other| other == part))
    }

    /// Scores how well code for this target runs on `device`. Higher is better, and `None` means
    /// that it does not run.
    pub fn fit_on(&self, device: &Self) -> Option<u32> {
        if self == device {
            Some(u32::MAX)
        } else if let Some(sm) = self.sm() {
            (GpuCode::Cubin(sm).fit(device) == Fit::Native).then_some(sm.number)
        } else if self.covers(device) {
            Some(1)
        } else {
            // A device whose features are not known is taken to have those that the code needs.
            device.covers(self).then_some(0)
        }
    }

    /// The `HSA_OVERRIDE_GFX_VERSION` that lets code for this target run on a similar `device`.
    pub fn gfx_override_for(&self, device: &Self) -> Option<&'static str> {
        let (_, version, devices) =
            GFX_OVERRIDES.iter().find(|(processor, ..)| *processor == self.processor())?;
        devices.contains(&device.processor()).then_some(*version)
    }

    /// Like [`Self::fit_on`], but also accepts a device that needs an override, and ranks it last.
    /// The flag is true if no override is needed.
    pub fn rank_on(&self, device: &Self) -> Option<(bool, u32)> {
        match self.fit_on(device) {
            Some(score) => Some((true, score)),
            None => self.gfx_override_for(device).map(|_| (false, 0)),
        }
    }

    pub fn sm(&self) -> Option<Sm> {
        Sm::parse(self.0.strip_prefix("sm_")?)
    }

    /// The spelling for file names. It has no colon, since image references and bind options split
    /// at one.
    pub fn slug(&self) -> String {
        self.0.replace('-', "_off").replace('+', "_on").replace(':', "-")
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(text: &str) -> Target {
        text.parse().unwrap()
    }

    #[test]
    fn spellings_become_canonical() {
        for (spelling, canonical) in [
            (" GFX90A ", "gfx90a"),
            ("MI250X", "gfx90a"),
            ("gfx90a:xnack-:sramecc+", "gfx90a:sramecc+:xnack-"),
            ("sm80", "sm_80"),
            ("8.0", "sm_80"),
            ("9.0a", "sm_90a"),
        ] {
            assert_eq!(target(spelling).to_string(), canonical);
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "gfx", "sm_81", "sm_80:xnack-", "gfx90a:xnack", "gfx90a:xnack+:xnack-"] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_processor_covers_its_features() {
        assert!(target("gfx90a").covers(&target("gfx90a:xnack-")));
        assert!(!target("gfx90a:xnack-").covers(&target("gfx90a")));
        assert!(!target("gfx90a:xnack-").covers(&target("gfx90a:xnack+")));
    }

    #[test]
    fn code_fits_its_own_family_only() {
        for (code, device, fits) in [
            ("sm_80", "sm_86", true),
            ("sm_86", "sm_80", false),
            ("sm_80", "sm_90", false),
            ("sm_90a", "sm_90", true),
            ("sm_100a", "sm_103", false),
            ("gfx90a", "gfx90a:xnack-", true),
            ("gfx90a:xnack+", "gfx90a:xnack-", false),
            ("gfx1100", "gfx1101", false),
        ] {
            assert_eq!(target(code).fit_on(&target(device)).is_some(), fits, "{code} on {device}");
        }
    }

    #[test]
    fn slugs_keep_settings_apart() {
        assert_eq!(target("gfx90a:sramecc+:xnack-").slug(), "gfx90a-sramecc_on-xnack_off");
    }

    #[test]
    fn torch_gets_a_dotted_capability() {
        for (text, dotted) in [("sm_80", "8.0"), ("sm_90a", "9.0a"), ("sm_120", "12.0")] {
            assert_eq!(target(text).build_variables()["TORCH_CUDA_ARCH_LIST"], dotted);
        }
    }
}
