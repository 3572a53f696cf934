//! The result of checking an image: its findings with waivers applied, and the verdict.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::finding::{Finding, Level};
use super::gpu_coverage::GpuSupport;
use super::waivers;
use crate::base::target::Target;
use crate::recipe::spec::Waiver;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    /// Nothing is wrong with what was checked, but something could not be checked.
    NotChecked,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub verdict: Verdict,
    pub target: Option<String>,
    /// The GPUs on which the image's code runs, and how it runs on each.
    pub serves: BTreeMap<String, GpuSupport>,
    /// The GPUs that each program and library has code for.
    pub gpu_code: BTreeMap<String, BTreeSet<String>>,
    pub findings: Vec<Finding>,
}

impl Report {
    pub(super) fn new(
        target: Option<&Target>,
        mut findings: Vec<Finding>,
        waivers: &[Waiver],
    ) -> Result<Self> {
        waivers::apply(waivers, &mut findings)?;
        // Several programs may run into the same problem. Only the most severe finding is kept.
        findings.sort();
        let mut seen = BTreeSet::new();
        findings.retain(|finding| seen.insert((finding.path.clone(), finding.message.clone())));
        let mut report = Self {
            verdict: Verdict::Passed,
            target: target.map(ToString::to_string),
            serves: BTreeMap::new(),
            gpu_code: BTreeMap::new(),
            findings,
        };
        if report.count(Level::Error) > 0 {
            report.verdict = Verdict::Failed;
        } else if report.findings.iter().any(|finding| finding.level == Level::NotChecked) {
            report.verdict = Verdict::NotChecked;
        }
        Ok(report)
    }

    fn unwaived(&self, level: Level) -> impl Iterator<Item = &Finding> {
        self.findings
            .iter()
            .filter(move |finding| finding.level == level && finding.waived.is_none())
    }

    /// The errors that are not waived.
    pub fn errors(&self) -> impl Iterator<Item = &Finding> {
        self.unwaived(Level::Error)
    }

    /// The number of findings of `level` that are not waived.
    pub fn count(&self, level: Level) -> usize {
        self.unwaived(level).count()
    }

    /// A phrase such as "2 warnings and 1 unchecked part", or `None` if there is neither.
    pub fn warning_summary(&self) -> Option<String> {
        let kinds = [(Level::Warning, "warning"), (Level::NotChecked, "unchecked part")];
        let counts = kinds.into_iter().filter_map(|(level, noun)| match self.count(level) {
            0 => None,
            1 => Some(format!("1 {noun}")),
            count => Some(format!("{count} {noun}s")),
        });
        counts.reduce(|first, second| format!("{first} and {second}"))
    }
}
