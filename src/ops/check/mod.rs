//! Will it run? Judges an image from its files alone, with no GPU and no vendor's tool.
//!
//! An error is something that is sure to fail when the image is used as it is meant to be. Whatever
//! could be a vendor's optional part is at most a warning. `docs/check.md` has the rules.

mod alternatives;
mod command;
mod finding;
mod gpu_code;
mod gpu_runtimes;
mod kernel_folders;
mod load_simulation;
mod loader;
mod permissions;
mod site_compatibility;
mod symbols;
mod torch;
mod unreadable;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use crate::image::{Depth, Files};
pub use command::{CheckRequest, CheckResult, CheckedImage, check};
pub use finding::{Finding, Level, describe};
pub use loader::{Loader, Object, Process, is_of_driver};
pub use site_compatibility::COLLECTIVES;

use crate::base::event::activity;
use crate::base::target::Target;
use crate::format::binary::FACTS_VERSION;
use crate::format::oci::{Blob, Image};
use crate::ops::Context;
use crate::recipe::spec::{File, PathPatterns, Site, Waiver};
use crate::storage::store::Store;
use gpu_code::Inventory;

/// Raise it when the same facts would give another report, since the store keeps reports.
const RULES_VERSION: u32 = 2;

/// Where an image is to run. With no target, it is judged for its own.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub target: Option<&'a Target>,
    pub site: Option<&'a Site>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    /// Nothing is wrong with what could be judged, and something could not be.
    NotChecked,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub verdict: Verdict,
    pub target: Option<String>,
    /// The GPUs on which its code runs, and how: `native`, `jit` and so on.
    pub serves: BTreeMap<String, String>,
    /// What each program and library has code for.
    pub gpu_code: BTreeMap<String, BTreeSet<String>>,
    pub findings: Vec<Finding>,
}

/// Checks an image whose layers are in the store.
pub fn image(context: &Context<'_>, image: &Image, on: Destination<'_>) -> Result<Report> {
    let target = on.target;
    let site = on.site.map(|it| (&it.name, it.file.as_ref().map(File::text)));
    let versions = (env!("CARGO_PKG_VERSION"), FACTS_VERSION, RULES_VERSION);
    let note = ("check", versions, image.digest(), target, site);
    if let Some(report) = context.store.note(&note) {
        return Ok(report);
    }
    let label = target.map_or("check".into(), |target| format!("check [{target}]"));
    let report = activity(context.observer, &label, || {
        judge(&Files::of_image(context.store, image, Depth::Whole)?, on)
    })?;
    context.store.set_note(&note, &report)?;
    Ok(report)
}

/// Checks a SIF, a squashfs, a folder or one file.
pub fn path(path: &Path, on: Destination<'_>) -> Result<Report> {
    judge(&Files::at(path, Depth::Whole)?, on)
}

/// Checks that all GPU code in `blobs`, which the step `maker` compiled for `target`, serves it.
pub fn compiled_for(
    store: &Store,
    blobs: &[Blob],
    maker: &str,
    target: &Target,
    waivers: Vec<Waiver>,
) -> Result<Report> {
    let subject = Files::of_output(store, blobs, maker, waivers)?;
    let findings = Inventory::of(&subject).judge_compiled(target);
    Report::new(&subject, Some(target), findings)
}

pub fn judge(subject: &Files, Destination { target, site }: Destination<'_>) -> Result<Report> {
    let target = target.or(subject.target.as_ref());
    let inventory = Inventory::of(subject);
    let mut findings = target.map_or_else(|| inventory.unjudged(None), |it| inventory.judge(it));
    let (faults, torches) = load_simulation::judge(subject, site)?;
    findings.extend(faults);
    findings.extend(target.into_iter().flat_map(|target| torch::judge(subject, &torches, target)));
    findings.extend(permissions::judge(subject));
    findings.extend(gpu_runtimes::triton_without_compiler(subject));
    findings.extend(subject.unread());
    let serves = inventory.served(|target| torch::judge(subject, &torches, target));
    let gpu_code = inventory.listing();
    Ok(Report { serves, gpu_code, ..Report::new(subject, target, findings)? })
}

impl Report {
    fn new(subject: &Files, target: Option<&Target>, mut findings: Vec<Finding>) -> Result<Self> {
        for Waiver { check, path, reason } in &subject.waivers {
            let pattern = PathPatterns::new(std::slice::from_ref(path))?;
            let is_meant =
                |it: &&mut Finding| it.check == *check && pattern.matches(it.path.as_bytes());
            for finding in findings.iter_mut().filter(is_meant) {
                finding.waived = Some(reason.clone());
            }
        }
        // One fault may be met on several ways. The gravest stands.
        findings.sort();
        let mut seen = BTreeSet::new();
        findings.retain(|it| seen.insert((it.path.clone(), it.message.clone())));
        let mut report = Self {
            verdict: Verdict::Passed,
            target: target.map(ToString::to_string),
            serves: BTreeMap::new(),
            gpu_code: BTreeMap::new(),
            findings,
        };
        if report.count(Level::Error) > 0 {
            report.verdict = Verdict::Failed;
        } else if report.findings.iter().any(|it| it.level == Level::NotChecked) {
            report.verdict = Verdict::NotChecked;
        }
        Ok(report)
    }

    fn standing(&self, level: Level) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(move |it| it.level == level && it.waived.is_none())
    }

    pub fn errors(&self) -> impl Iterator<Item = &Finding> {
        self.standing(Level::Error)
    }

    pub fn count(&self, level: Level) -> usize {
        self.standing(level).count()
    }

    /// Its warnings and what it left unchecked, in a few words.
    pub fn doubts(&self) -> Option<String> {
        let kinds = [(Level::Warning, "warning"), (Level::NotChecked, "unchecked part")];
        let counts = kinds.into_iter().filter_map(|(level, noun)| match self.count(level) {
            0 => None,
            1 => Some(format!("1 {noun}")),
            count => Some(format!("{count} {noun}s")),
        });
        counts.reduce(|first, second| format!("{first} and {second}"))
    }
}
