//! Whether the GPU code in programs and libraries serves a target.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BStr, ByteSlice};

use super::finding::{Finding, Level};
use super::kernel_folders::KernelFolders;
use crate::base::image_path::split;
use crate::base::target::{Code, Fit, Target, Vendor};
use crate::format::binary::{Facts, Unit};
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

/// NVIDIA's libraries that choose their kernels by the GPU that they find. Most units of one may be
/// for other GPUs, even of those that were built for several.
const DISPATCHING_LIBRARIES: [&str; 5] =
    ["libcublas", "libcudnn", "libcufft", "libcusolver", "libcusparse"];

/// All GPU code of a subject.
pub struct Inventory<'a> {
    subject: &'a Files,
    /// What is needed whole, unlike a kernel file, which is one of several choices.
    programs: Vec<(&'a BStr, &'a Facts)>,
    folders: KernelFolders<'a>,
}

/// How a file's units fare on one GPU.
struct Coverage {
    /// The way in which most of those that run do so.
    fit: Fit,
    unserved: usize,
    all: usize,
}

impl Coverage {
    fn of(path: &BStr, facts: &Facts, target: &Target) -> Self {
        let tally = |units: &mut dyn Iterator<Item = (&Unit, &usize)>| {
            let mut counts = BTreeMap::<Fit, usize>::new();
            for (unit, count) in units {
                *counts.entry(best_fit(unit, target)).or_default() += count;
            }
            (counts.remove(&Fit::No).unwrap_or_default(), counts)
        };
        let (unserved, served) = tally(&mut facts.units.iter());
        let all = unserved + served.values().sum::<usize>();
        if served.contains_key(&Fit::Native) && is_one_of(&DISPATCHING_LIBRARIES, path) {
            return Self { fit: Fit::Native, unserved: 0, all };
        }
        // Vendors add units that are tuned for one GPU each. Those built for many show what a library
        // is meant for, and a few strays with PTX do not make up for them.
        let (lacking, having) = tally(&mut facts.units.iter().filter(|(unit, _)| is_general(unit)));
        let commonest = having.iter().max_by_key(|(_, count)| **count);
        let fit = match commonest.or(served.last_key_value()) {
            Some((fit, _)) if lacking <= having.values().sum() => *fit,
            _ => Fit::No,
        };
        Self { fit, unserved, all }
    }
}

pub fn best_fit<'a>(codes: impl IntoIterator<Item = &'a Code>, target: &Target) -> Fit {
    codes.into_iter().map(|code| code.fit(target)).max().unwrap_or(Fit::No)
}

fn is_optional(path: &BStr) -> bool {
    is_one_of(&OPTIONAL_LIBRARIES, path)
}

fn is_one_of(libraries: &[&str], path: &BStr) -> bool {
    libraries.iter().any(|name| split(path).1.starts_with(name.as_bytes()))
}

/// The path up to the toolkit's release, in a name such as `libbitsandbytes_cuda118.so`.
fn family_of(path: &BStr) -> Option<&[u8]> {
    let name = path.len() - split(path).1.len();
    let at = ["_cuda", "_rocm"].iter().find_map(|label| path[name..].find(label))? + name;
    path.get(at + "_cuda".len()).is_some_and(u8::is_ascii_digit).then(|| &path.as_bytes()[..at])
}

fn is_general(unit: &Unit) -> bool {
    let generation = |code: &Code| match code {
        Code::Cubin(sm) | Code::Ptx(sm) => (sm.number / 10).to_string(),
        other => other.to_string().split(':').take(1).collect(),
    };
    unit.iter().map(generation).collect::<BTreeSet<_>>().len() > 2
}

pub fn listed<'a>(codes: impl IntoIterator<Item = &'a Code>) -> String {
    Vec::from_iter(codes.into_iter().map(ToString::to_string)).join(", ")
}

impl<'a> Inventory<'a> {
    pub fn of(subject: &'a Files) -> Self {
        let folders = KernelFolders::of(subject);
        let with_code = subject.binaries.iter().filter(|(_, facts)| !facts.listed.is_empty());
        let programs = with_code.map(|(path, facts)| (path.as_bstr(), &**facts));
        Self { subject, programs: programs.filter(|it| !folders.holds(it.0)).collect(), folders }
    }

    pub fn judge(&self, target: &Target) -> Vec<Finding> {
        let mut findings = self.findings(target, false);
        findings.extend(self.unjudged(Some(target)));
        findings
    }

    /// For code that a layer compiled for `target`: every unit must serve it.
    pub fn judge_compiled(&self, target: &Target) -> Vec<Finding> {
        self.findings(target, true)
    }

    fn findings(&self, target: &Target, is_compiled: bool) -> Vec<Finding> {
        let is_served = self.fits(target).any(|fit| fit > Fit::Unknown);
        let judge = |&(path, facts): &(&BStr, &Facts)| {
            let coverage = Coverage::of(path, facts, target);
            let codes = facts.codes();
            codes.first()?;
            // An image for one vendor often holds another's optional back end. It has just one torch.
            let is_stray = codes.iter().all(|code| code.vendor() != Some(target.vendor()))
                && is_served
                && !split(path).1.starts_with(b"libtorch_");
            let is_spare = is_served && is_optional(path);
            let level = match coverage.fit {
                Fit::No if !is_compiled && self.has_served_sibling(path, target) => Level::Note,
                Fit::No if (is_stray || is_spare) && !is_compiled => Level::Warning,
                Fit::No => Level::Error,
                _ if coverage.unserved > 0 && is_compiled => Level::Error,
                _ if coverage.unserved > 0 && !self.subject.is_from_vendor(path) => Level::Warning,
                Fit::Unusual => Level::Warning,
                Fit::Jit | Fit::Generic => Level::Note,
                Fit::Native | Fit::Unknown => return None,
            };
            let (message, remedy) = explain(&coverage, level, &listed(codes), target);
            Some(self.subject.finding(level, Check::GpuCode, path).says(message, remedy))
        };
        self.programs.iter().filter_map(judge).chain(self.folders.judge(target)).collect()
    }

    /// Whether the library at `path` is one of several builds among which its package chooses, and another serves.
    fn has_served_sibling(&self, path: &BStr, target: &Target) -> bool {
        let family = family_of(path);
        let mut siblings = self
            .programs
            .iter()
            .filter(|(other, _)| family.is_some() && family_of(other) == family);
        siblings.any(|(other, facts)| Coverage::of(other, facts, target).fit > Fit::Unknown)
    }

    /// The code that has no rules here, and that `target`, if there is one, would depend on.
    pub fn unjudged(&self, target: Option<&Target>) -> Vec<Finding> {
        let finding = |path| self.subject.finding(Level::NotChecked, Check::GpuCode, path);
        let files = self.subject.binaries.iter().filter_map(|(path, facts)| {
            let is_relied_on =
                |unit: &&Unit| target.is_none_or(|it| best_fit(*unit, it) == Fit::Unknown);
            let mut codes = facts.units.keys().filter(is_relied_on).flatten();
            let unknown = codes.find(|code| code.vendor().is_none())?;
            let message = format!("holds {unknown}, which imgbuild cannot judge");
            Some(finding(path.as_bstr()).says(message, "try it on the GPU"))
        });
        let whole = target.filter(|it| it.vendor() == Vendor::Xpu).map(|target| {
            let message =
                format!("was not checked for {target}: imgbuild has no rules for Intel's GPUs");
            finding("".into()).says(message, "try it on the GPU")
        });
        files.chain(whole).collect()
    }

    fn fits(&self, target: &Target) -> impl Iterator<Item = Fit> {
        let needed =
            self.programs.iter().filter(|(path, _)| !is_optional(path) || self.programs.len() == 1);
        let programs = needed.map(|(path, facts)| Coverage::of(path, facts, target).fit);
        programs.chain(self.folders.fits(target))
    }

    /// `other_faults` gives what else speaks against a target.
    pub fn served(
        &self,
        other_faults: impl Fn(&Target) -> Vec<Finding>,
    ) -> BTreeMap<String, String> {
        let chips =
            Target::processors().filter(|it| !it.starts_with("sm_") || !it.ends_with(['a', 'f']));
        let served = chips.filter_map(|chip| {
            let target = chip.parse().ok()?;
            let way = match self.fits(&target).filter(|fit| *fit > Fit::Unknown).min()? {
                Fit::Unusual => "unusual-features",
                Fit::Jit => "jit",
                Fit::Generic => "generic",
                _ => "native",
            };
            let mut findings =
                self.findings(&target, false).into_iter().chain(other_faults(&target));
            let is_sound = findings.all(|finding| finding.level != Level::Error);
            is_sound.then(|| (chip.into(), way.into()))
        });
        served.collect()
    }

    pub fn listing(&self) -> BTreeMap<String, BTreeSet<String>> {
        let programs =
            self.programs.iter().map(|(path, facts)| (*path, facts.listed.iter().collect()));
        let all = programs.chain(self.folders.listing());
        all.map(|(path, codes)| {
            (format!("/{path}"), codes.iter().map(ToString::to_string).collect())
        })
        .collect()
    }
}

fn explain(coverage: &Coverage, level: Level, codes: &str, target: &Target) -> (String, String) {
    let Coverage { fit, unserved, all } = coverage;
    let rebuild = format!("build it for {target}, or take a build that is for {target}");
    match fit {
        Fit::No if unserved == all => {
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
        Fit::Unusual if *unserved == 0 => (
            format!("runs on {target} only with xnack on or sramecc off; it has code for {codes}"),
            format!("for xnack set `HSA_XNACK=1`, or build it for plain {}", target.processor()),
        ),
        _ => (
            format!(
                "has no code for {target} in {unserved} of its {all} units; it has code for {codes}"
            ),
            format!("compile every source file for {target}"),
        ),
    }
}
