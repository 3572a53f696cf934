//! Works out how well the GPU code of one binary covers one GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use bstr::BStr;
use serde::{Deserialize, Serialize};

use crate::base::image_path::split;
use crate::base::target::{Fit, GpuCode, Target};
use crate::format::binary::{BinaryInfo, Unit};

/// NVIDIA's libraries that choose their kernels by the GPU that they find. Most of their units may be
/// for other GPUs, even among the units that were built for several.
const DISPATCHING_LIBRARIES: [&str; 5] =
    ["libcublas", "libcudnn", "libcufft", "libcusolver", "libcusparse"];

/// How an image's code runs on a GPU that it supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuSupport {
    Native,
    /// It runs through AMD's generic code for a family of GPUs.
    Generic,
    /// The driver compiles its PTX when it is loaded.
    Jit,
    /// It runs only with xnack on or sramecc off.
    UnusualFeatures,
}

impl GpuSupport {
    /// Returns `None` if the code does not run, or if it is not known whether it does.
    pub(super) fn from_fit(fit: Fit) -> Option<Self> {
        match fit {
            Fit::Native => Some(Self::Native),
            Fit::Generic => Some(Self::Generic),
            Fit::Jit => Some(Self::Jit),
            Fit::NonDefaultFeatures => Some(Self::UnusualFeatures),
            Fit::Unknown | Fit::No => None,
        }
    }
}

impl Display for GpuSupport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Generic => "generic",
            Self::Jit => "jit",
            Self::UnusualFeatures => "unusual-features",
        })
    }
}

/// How the compilation units of a binary fit one GPU.
pub struct Coverage {
    /// The most common fit among the units that run.
    pub fit: Fit,
    /// The number of units that have no code for the GPU.
    pub uncovered: usize,
    pub total: usize,
}

impl Coverage {
    pub fn new(path: &BStr, binary_info: &BinaryInfo, target: &Target) -> Self {
        let (uncovered, covered) = count_by_fit(&binary_info.units, target);
        let total = uncovered + covered.values().sum::<usize>();
        if covered.contains_key(&Fit::Native) && is_one_of(&DISPATCHING_LIBRARIES, path) {
            return Self { fit: Fit::Native, uncovered: 0, total };
        }
        // Vendors add units that are tuned for one GPU each. The units built for many GPUs show what a
        // library is meant for, and a few others with PTX do not make up for them.
        let general_units =
            binary_info.units.iter().filter(|(unit, _)| is_for_many_generations(unit));
        let (general_uncovered, general_covered) = count_by_fit(general_units, target);
        let most_common = general_covered.iter().max_by_key(|(_, count)| **count);
        let fit = match most_common.or(covered.last_key_value()) {
            Some((fit, _)) if general_uncovered <= general_covered.values().sum() => *fit,
            _ => Fit::No,
        };
        Self { fit, uncovered, total }
    }
}

/// Returns the number of units that do not run on `target`, and the number of the others by their fit.
fn count_by_fit<'a>(
    units: impl IntoIterator<Item = (&'a Unit, &'a usize)>,
    target: &Target,
) -> (usize, BTreeMap<Fit, usize>) {
    let mut counts = BTreeMap::<Fit, usize>::new();
    for (unit, count) in units {
        *counts.entry(best_fit(unit, target)).or_default() += count;
    }
    (counts.remove(&Fit::No).unwrap_or_default(), counts)
}

fn is_for_many_generations(unit: &Unit) -> bool {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Generation<'a> {
        NvidiaMajor(u64),
        Processor(&'a str),
    }
    let generations: BTreeSet<_> = unit
        .iter()
        .map(|code| match code {
            GpuCode::Cubin(sm) | GpuCode::Ptx(sm) => {
                Generation::NvidiaMajor((sm.number / 10).into())
            }
            GpuCode::Amd(name) | GpuCode::Unknown(name) => {
                Generation::Processor(name.split(':').next().unwrap_or(name))
            }
        })
        .collect();
    generations.len() > 2
}

pub fn best_fit<'a>(codes: impl IntoIterator<Item = &'a GpuCode>, target: &Target) -> Fit {
    codes.into_iter().map(|code| code.fit(target)).max().unwrap_or(Fit::No)
}

/// Whether the file name of `path` starts with one of `libraries`.
pub fn is_one_of(libraries: &[&str], path: &BStr) -> bool {
    let (_, name) = split(path);
    libraries.iter().any(|library| name.starts_with(library.as_bytes()))
}

pub fn join_codes<'a>(codes: impl IntoIterator<Item = &'a GpuCode>) -> String {
    let names: Vec<_> = codes.into_iter().map(ToString::to_string).collect();
    names.join(", ")
}
