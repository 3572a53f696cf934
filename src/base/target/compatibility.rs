//! What a piece of GPU code was compiled for, and the vendors' rules for where it runs.

use std::fmt;
use std::ops::Range;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::{Target, Vendor};

/// AMD's generic targets and their members. `x` stands for any digit.
const GENERIC_TARGETS: [(&str, &[&str]); 6] = [
    ("gfx9-generic", &["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"]),
    ("gfx9-4-generic", &["gfx940", "gfx941", "gfx942", "gfx950"]),
    ("gfx10-1-generic", &["gfx101x"]),
    ("gfx10-3-generic", &["gfx103x"]),
    ("gfx11-generic", &["gfx110x", "gfx115x"]),
    ("gfx12-generic", &["gfx120x"]),
];
/// The feature settings that an AMD device has unless someone changes them.
const DEFAULT_FEATURES: [&str; 2] = ["sramecc+", "xnack-"];

/// An NVIDIA architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sm {
    /// The number is ten times the major version, plus the minor version.
    pub number: u32,
    /// The suffix `a` limits code to this chip, and `f` to its family.
    pub suffix: Option<char>,
}

/// The GPU that a piece of code was compiled for, and the form of that code.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GpuCode {
    Cubin(Sm),
    Ptx(Sm),
    /// A target id, a generic target, or a family such as `gfx11xx`.
    Amd(String),
    /// A form for which imgbuild has no rules.
    Unknown(String),
}

/// How well code runs on a device. The variants are ordered from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    Unknown,
    /// The code runs only if the device's xnack or sramecc setting is not the default.
    NonDefaultFeatures,
    /// The driver compiles the code when it is loaded.
    Jit,
    Generic,
    Native,
}

impl Sm {
    /// Reads `80` or `90a`.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let number = text.trim_end_matches(['a', 'f']);
        Some(Self { number: number.parse().ok()?, suffix: text[number.len()..].chars().next() })
    }
}

impl GpuCode {
    pub fn vendor(&self) -> Option<Vendor> {
        match self {
            Self::Cubin(_) | Self::Ptx(_) => Some(Vendor::Cuda),
            Self::Amd(_) => Some(Vendor::Rocm),
            Self::Unknown(_) => None,
        }
    }

    pub fn fit(&self, device: &Target) -> Fit {
        match (self, device.sm()) {
            (Self::Cubin(code) | Self::Ptx(code), Some(Sm { number: chip, .. })) => {
                let is_ptx = matches!(self, Self::Ptx(_));
                let runs = match code.suffix {
                    Some('a') => code.number == chip,
                    None if is_ptx => code.number <= chip,
                    _ => code.number <= chip && code.number / 10 == chip / 10,
                };
                match (runs, is_ptx) {
                    (false, _) => Fit::No,
                    (true, true) => Fit::Jit,
                    (true, false) => Fit::Native,
                }
            }
            (Self::Amd(id), _) => amd_fit(id, device),
            (Self::Unknown(_), _) => Fit::Unknown,
            _ => Fit::No,
        }
    }
}

fn amd_fit(id: &str, device: &Target) -> Fit {
    let is_device = |pattern: &str| {
        let name = device.processor();
        name.len() == pattern.len()
            && pattern
                .bytes()
                .zip(name.bytes())
                .all(|(wanted, actual)| wanted == actual || wanted == b'x')
    };
    let mut parts = id.split(':');
    let processor = parts.next().unwrap_or_default();
    let by_processor = match GENERIC_TARGETS.iter().find(|(name, _)| *name == processor) {
        Some((_, members)) if members.iter().copied().any(is_device) => Fit::Generic,
        None if is_device(processor) => Fit::Native,
        _ => Fit::No,
    };
    let by_feature = |feature: &str| {
        let name = feature.trim_end_matches(['+', '-']);
        match device.0.split(':').find(|setting| setting.starts_with(name)) {
            Some(setting) if setting != feature => Fit::No,
            None if !DEFAULT_FEATURES.contains(&feature) => Fit::NonDefaultFeatures,
            _ => Fit::Native,
        }
    };
    parts.map(by_feature).fold(by_processor, Fit::min)
}

/// Finds the GPUs that a kernel file's path names, each with its byte range in the path.
pub fn gpus_named_in(path: &[u8]) -> Vec<(Range<usize>, GpuCode)> {
    let starts_word = |at: &usize| *at == 0 || !path[at - 1].is_ascii_alphabetic();
    let find = |prefix, parse: fn(&str) -> Option<(usize, GpuCode)>| {
        path.find_iter(prefix).filter(starts_word).filter_map(move |at| {
            let (length, code) = parse(path[at..].utf8_chunks().next()?.valid())?;
            Some((at..at + length, code))
        })
    };
    find("gfx", parse_amd_name).chain(find("sm", parse_nvidia_name)).collect()
}

/// Parses the target at the start of `text`, and returns its length too. A processor's name has a
/// fixed length, because MIOpen appends a count of compute units, as in `gfx90a68`.
fn parse_amd_name(text: &str) -> Option<(usize, GpuCode)> {
    let generic = GENERIC_TARGETS.iter().map(|(name, _)| *name).find(|name| text.starts_with(name));
    let processor = generic.or_else(|| {
        let name = text.get(..if text.starts_with("gfx1") { 7 } else { 6 })?;
        let is_digit = |(at, byte): (usize, u8)| {
            byte.is_ascii_digit() || at > 0 && (byte.is_ascii_hexdigit() || byte == b'x')
        };
        name.bytes().skip(3).enumerate().all(is_digit).then_some(name)
    })?;
    let mut id = processor.to_owned();
    let mut length = processor.len();
    for feature in super::AMD_FEATURES {
        if text[length..].strip_prefix(['-', ':']).is_some_and(|rest| rest.starts_with(feature)) {
            id = format!("{id}:{feature}");
            length += 1 + feature.len();
        }
    }
    Some((length, GpuCode::Amd(id)))
}

fn parse_nvidia_name(text: &str) -> Option<(usize, GpuCode)> {
    let rest = text["sm".len()..].trim_start_matches('_');
    let word = rest.split(|c: char| !c.is_ascii_alphanumeric()).next()?;
    let sm = Sm::parse(word).filter(|sm| (30..200).contains(&sm.number))?;
    Some((text.len() - rest.len() + word.len(), GpuCode::Cubin(sm)))
}

impl fmt::Display for GpuCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, Sm { number, suffix }) = match self {
            Self::Cubin(sm) => ("sm", sm),
            Self::Ptx(sm) => ("compute", sm),
            Self::Amd(name) | Self::Unknown(name) => return f.write_str(name),
        };
        write!(f, "{prefix}_{number}")?;
        if let Some(suffix) = suffix {
            write!(f, "{suffix}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(text: &str) -> GpuCode {
        match text.split_once('_') {
            Some(("sm", sm)) => GpuCode::Cubin(Sm::parse(sm).unwrap()),
            Some((_, sm)) => GpuCode::Ptx(Sm::parse(sm).unwrap()),
            None => GpuCode::Amd(text.into()),
        }
    }

    #[test]
    fn the_vendors_rules_hold() {
        for (compiled_for, device, fit) in [
            ("sm_80", "sm_89", Fit::Native),
            ("sm_75", "sm_80", Fit::No),
            ("sm_86", "sm_80", Fit::No),
            ("compute_75", "sm_120", Fit::Jit),
            ("compute_90", "sm_80", Fit::No),
            ("sm_90a", "sm_90", Fit::Native),
            ("compute_90a", "sm_100", Fit::No),
            ("sm_100a", "sm_103", Fit::No),
            ("sm_100f", "sm_103", Fit::Native),
            ("compute_100f", "sm_120", Fit::No),
            ("sm_80", "gfx90a", Fit::No),
            ("gfx90a", "sm_80", Fit::No),
            ("gfx908", "gfx90a", Fit::No),
            ("gfx90a", "gfx90a:sramecc+:xnack-", Fit::Native),
            ("gfx90a:xnack-", "gfx90a:sramecc+:xnack-", Fit::Native),
            ("gfx90a:xnack+", "gfx90a:sramecc+:xnack-", Fit::No),
            ("gfx90a:sramecc-", "gfx90a:sramecc+", Fit::No),
            ("gfx90a:xnack-", "gfx90a", Fit::Native),
            ("gfx90a:xnack+", "gfx90a", Fit::NonDefaultFeatures),
            ("gfx9-generic", "gfx906", Fit::Generic),
            ("gfx9-generic", "gfx90a", Fit::No),
            ("gfx9-4-generic:xnack+", "gfx942:xnack-", Fit::No),
            ("gfx11-generic", "gfx1151", Fit::Generic),
            ("gfx110x", "gfx1151", Fit::No),
            ("gfx11xx", "gfx1151", Fit::Native),
        ] {
            let found = code(compiled_for).fit(&device.parse().unwrap());
            assert_eq!(found, fit, "{compiled_for} on {device}");
        }
    }

    #[test]
    fn names_of_kernel_files_are_read() {
        for (path, named) in [
            ("TensileLibrary_lazy_gfx1100.dat", "gfx1100"),
            ("Kernels.so-000-gfx90a-xnack-.hsaco", "gfx90a:xnack-"),
            ("db/gfx90a6e.HIP.fdb.txt", "gfx90a"),
            ("db/gfx942130.kdb", "gfx942"),
            ("aotriton.images/amd-gfx11xx/flash/a.aks2", "gfx11xx"),
            ("fallback_gfx10-3-generic.hsaco", "gfx10-3-generic"),
            ("ops_sm90a.so", "sm_90a"),
            ("gfx90a/sm_80.bin", "gfx90a sm_80"),
            ("TensileLibrary_Type_HH_fallback.dat", ""),
            ("libgfxdraw.so/gfx/wasm32/libsm3.so/gfx\u{e9}\u{e9}", ""),
        ] {
            let found: Vec<_> =
                gpus_named_in(path.as_bytes()).iter().map(|(_, code)| code.to_string()).collect();
            assert_eq!(found.join(" "), named, "{path}");
        }
    }
}
