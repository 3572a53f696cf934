//! Checks whether the GPU code in programs and libraries runs on a target.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, ByteSlice};

use super::finding::{Finding, Level};
use super::gpu_coverage::{Coverage, GpuSupport, best_fit, is_one_of, join_codes};
use super::kernel_folders::KernelFolders;
use crate::base::image_path::split;
use crate::base::target::{Fit, GpuCode, Target, Vendor};
use crate::format::binary::BinaryInfo;
use crate::image::Files;
use crate::recipe::spec::Check;

/// Libraries that their callers use only on the GPUs that they support.
const OPTIONAL_LIBRARIES: [&str; 7] = [
    "libaotriton",
    "libcufile",
    "libcusparseLt",
    "libhipblaslt",
    "libhipsparselt",
    "libnvshmem",
    "librocshmem",
];

/// All GPU code of an image.
pub struct GpuCodeCheck<'a> {
    files: &'a Files,
    /// The binaries that are needed whole, unlike kernel files, of which a library picks some.
    binaries: Vec<(&'a BStr, &'a BinaryInfo)>,
    kernel_folders: KernelFolders<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Strictness {
    /// An image may hold optional code for other GPUs.
    WholeImage,
    /// A layer compiled the code for the target, so every unit must run on it.
    JustCompiled,
}

impl<'a> GpuCodeCheck<'a> {
    pub fn new(files: &'a Files) -> Self {
        let kernel_folders = KernelFolders::new(files);
        let binaries = files
            .binaries
            .iter()
            .map(|(path, binary_info)| (path.as_bstr(), &**binary_info))
            .filter(|(path, binary_info)| {
                !binary_info.listed.is_empty() && !kernel_folders.contains(path)
            })
            .collect();
        Self { files, binaries, kernel_folders }
    }

    /// Checks a whole image. With no target, only code of an unknown kind is reported.
    pub fn check(&self, target: Option<&Target>) -> Vec<Finding> {
        let mut findings = match target {
            Some(target) => self.check_coverage(target, Strictness::WholeImage),
            None => Vec::new(),
        };
        findings.extend(self.unchecked_code(target));
        findings
    }

    /// Checks the code that a layer has just compiled for `target`.
    pub fn check_just_compiled(&self, target: &Target) -> Vec<Finding> {
        self.check_coverage(target, Strictness::JustCompiled)
    }

    fn check_coverage(&self, target: &Target, strictness: Strictness) -> Vec<Finding> {
        let is_strict = strictness == Strictness::JustCompiled;
        let any_code_runs = self.required_fits(target).any(|fit| fit > Fit::Unknown);
        let mut findings = Vec::new();
        for &(path, binary_info) in &self.binaries {
            let codes = binary_info.codes();
            if codes.is_empty() {
                continue;
            }
            let coverage = Coverage::new(path, binary_info, target);
            // An image for one vendor often holds another's optional back end, but it has just one torch.
            let is_other_back_end = codes.iter().all(|code| code.vendor() != Some(target.vendor()))
                && !is_one_of(&["libtorch_"], path);
            let is_unneeded = any_code_runs && (is_other_back_end || is_optional(path));
            let level = match coverage.fit {
                Fit::No if !is_strict && self.has_working_sibling(path, target) => Level::Note,
                Fit::No if !is_strict && is_unneeded => Level::Warning,
                Fit::No => Level::Error,
                _ if coverage.uncovered > 0 && is_strict => Level::Error,
                _ if coverage.uncovered > 0 && !self.files.is_from_vendor(path) => Level::Warning,
                Fit::NonDefaultFeatures => Level::Warning,
                Fit::Jit | Fit::Generic => Level::Note,
                Fit::Native | Fit::Unknown => continue,
            };
            let (message, remedy) = explain(&coverage, level, &join_codes(codes), target);
            findings.push(Finding::new(self.files, level, Check::GpuCode, path, message, remedy));
        }
        findings.extend(self.kernel_folders.check(target));
        findings
    }

    /// Whether the library at `path` is one of several builds among which its package chooses, and
    /// one of them runs on `target`.
    fn has_working_sibling(&self, path: &BStr, target: &Target) -> bool {
        let Some(prefix) = before_toolkit_version(path) else { return false };
        self.binaries.iter().filter(|(other, _)| before_toolkit_version(other) == Some(prefix)).any(
            |(other, binary_info)| Coverage::new(other, binary_info, target).fit > Fit::Unknown,
        )
    }

    /// Reports the code for which imgbuild has no rules, if `target` would depend on it.
    fn unchecked_code(&self, target: Option<&Target>) -> Vec<Finding> {
        let not_checked = |path: &BStr, message: String| {
            let remedy = "try it on the GPU";
            Finding::new(self.files, Level::NotChecked, Check::GpuCode, path, message, remedy)
        };
        let mut findings = Vec::new();
        for (path, binary_info) in &self.files.binaries {
            let unknown = binary_info
                .units
                .keys()
                .filter(|unit| target.is_none_or(|target| best_fit(*unit, target) == Fit::Unknown))
                .flatten()
                .find(|code| code.vendor().is_none());
            if let Some(code) = unknown {
                let message = format!("holds {code}, which imgbuild cannot judge");
                findings.push(not_checked(path.as_bstr(), message));
            }
        }
        if let Some(target) = target
            && target.vendor() == Vendor::Xpu
        {
            let message =
                format!("was not checked for {target}: imgbuild has no rules for Intel's GPUs");
            findings.push(not_checked("".into(), message));
        }
        findings
    }

    /// How each binary and kernel folder that is not optional fits `target`.
    fn required_fits(&self, target: &Target) -> impl Iterator<Item = Fit> {
        self.binaries
            .iter()
            .filter(|(path, _)| !is_optional(path) || self.binaries.len() == 1)
            .map(|(path, binary_info)| Coverage::new(path, binary_info, target).fit)
            .chain(self.kernel_folders.required_fits(target))
    }

    /// The known GPUs for which neither this check nor `other_checks` finds an error.
    pub fn supported_gpus(
        &self,
        other_checks: impl Fn(&Target) -> Vec<Finding>,
    ) -> BTreeMap<String, GpuSupport> {
        // Names such as `sm_90a` stand for a kind of code, and not for another GPU.
        let is_gpu = |name: &&str| !name.starts_with("sm_") || !name.ends_with(['a', 'f']);
        let supported = Target::processors().filter(is_gpu).filter_map(|name| {
            let target = name.parse().ok()?;
            let worst_fit = self.required_fits(&target).filter(|fit| *fit > Fit::Unknown).min()?;
            let mut findings = self.check_coverage(&target, Strictness::WholeImage);
            findings.extend(other_checks(&target));
            if findings.iter().any(|finding| finding.level == Level::Error) {
                return None;
            }
            Some((name.into(), GpuSupport::from_fit(worst_fit)?))
        });
        supported.collect()
    }

    /// The names of the GPU code in each binary and each kernel folder, by absolute path.
    pub fn codes_by_path(&self) -> BTreeMap<String, BTreeSet<String>> {
        self.binaries
            .iter()
            .map(|(path, binary_info)| (*path, binary_info.listed.iter().collect()))
            .chain(self.kernel_folders.codes_by_path())
            .map(|(path, codes): (_, BTreeSet<&GpuCode>)| {
                (format!("/{path}"), codes.iter().map(ToString::to_string).collect())
            })
            .collect()
    }
}

fn is_optional(path: &BStr) -> bool {
    is_one_of(&OPTIONAL_LIBRARIES, path)
}

/// The path up to the toolkit's name and version, in a name such as `libbitsandbytes_cuda118.so`.
fn before_toolkit_version(path: &BStr) -> Option<&[u8]> {
    let (_, name) = split(path);
    let in_name = ["_cuda", "_rocm"].iter().find_map(|toolkit| name.find(toolkit))?;
    let end = path.len() - name.len() + in_name;
    let has_version = path.get(end + "_cuda".len()).is_some_and(u8::is_ascii_digit);
    has_version.then(|| &path.as_bytes()[..end])
}

/// Returns the message and the remedy of a finding.
fn explain(coverage: &Coverage, level: Level, codes: &str, target: &Target) -> (String, String) {
    let Coverage { fit, uncovered, total } = coverage;
    let rebuild = format!("build it for {target}, or take a build that is for {target}");
    match fit {
        Fit::No if uncovered == total => {
            (format!("has no code for {target}, only for {codes}"), rebuild)
        }
        Fit::Jit if level == Level::Note => (
            format!("runs on {target} only through JIT compilation of its PTX"),
            format!("{rebuild}; until then, the first start is slow and needs a recent driver"),
        ),
        Fit::Generic if level == Level::Note => (
            format!("runs on {target} through generic code"),
            "use ROCm 6.4 or later, since older runtimes do not load it".into(),
        ),
        Fit::NonDefaultFeatures if *uncovered == 0 => (
            format!("runs on {target} only with xnack on or sramecc off; it has code for {codes}"),
            format!("for xnack set `HSA_XNACK=1`, or build it for plain {}", target.processor()),
        ),
        _ => (
            format!(
                "has no code for {target} in {uncovered} of its {total} units; it has code for {codes}"
            ),
            format!("compile every source file for {target}"),
        ),
    }
}
