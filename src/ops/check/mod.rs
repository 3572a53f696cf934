//! Checks whether an image will run, from its files alone: no GPU and no vendor's tool is needed.
//!
//! An error is something that is sure to fail when the image is used as it is meant to be. Whatever
//! could be a vendor's optional part is at most a warning. `docs/check.md` has the rules.

mod alternative_builds;
mod command;
mod damaged_files;
mod finding;
mod gpu_code;
mod gpu_coverage;
mod gpu_runtimes;
mod kernel_folders;
mod library_search;
mod load_simulation;
mod permissions;
mod report;
mod site_compatibility;
mod symbols;
mod torch_vendor;
mod waivers;

use std::path::Path;

use anyhow::Result;

pub use command::{CheckRequest, CheckResult, CheckedImage, check};
pub use finding::{Finding, Level, describe};
pub use gpu_coverage::GpuSupport;
pub use library_search::{Loader, Object, Process, is_driver_library};
pub use report::{Report, Verdict};
pub use site_compatibility::COLLECTIVE_LIBRARIES;

use crate::base::event::with_activity;
use crate::base::target::Target;
use crate::format::binary::BINARY_INFO_VERSION;
use crate::format::oci::{Blob, Image};
use crate::image::{Files, ScanMode};
use crate::ops::Context;
use crate::recipe::spec::{File, Site, Waiver};
use crate::storage::store::Store;
use gpu_code::GpuCodeCheck;

/// The store caches reports, so raise this whenever the same files would give another report.
const RULES_VERSION: u32 = 3;

/// Where an image is to run.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// `None` stands for the target that the image was built for.
    pub target: Option<&'a Target>,
    pub site: Option<&'a Site>,
}

/// Checks an image whose blobs are in the store.
pub fn check_image(
    context: &Context<'_>,
    image: &Image,
    destination: Destination<'_>,
) -> Result<Report> {
    let target = destination.target;
    let site = destination.site.map(|site| (&site.name, site.file.as_ref().map(File::text)));
    let versions = (env!("CARGO_PKG_VERSION"), BINARY_INFO_VERSION, RULES_VERSION);
    let cache_key = ("check", versions, image.digest(), target, site);
    if let Some(report) = context.store.note(&cache_key) {
        return Ok(report);
    }
    let label = target.map_or("check".into(), |target| format!("check [{target}]"));
    let report = with_activity(context.observer, &label, || {
        check_files(&Files::from_image(context.store, image, ScanMode::Eager)?, destination)
    })?;
    context.store.set_note(&cache_key, &report)?;
    Ok(report)
}

/// Checks a SIF, a squashfs, a folder or one file.
pub fn check_on_disk(path: &Path, destination: Destination<'_>) -> Result<Report> {
    check_files(&Files::open(path, ScanMode::Eager)?, destination)
}

/// Checks that all GPU code in `blobs`, which a step compiled for `target`, runs on that target.
pub fn compiled_for(
    store: &Store,
    blobs: &[Blob],
    step_name: &str,
    target: &Target,
    waivers: Vec<Waiver>,
) -> Result<Report> {
    let files = Files::from_step_output(store, blobs, step_name, waivers)?;
    let mut findings = GpuCodeCheck::new(&files).check_just_compiled(target);
    findings.extend(damaged_files::check_unreadable(&files)?);
    Report::new(Some(target), findings, &files.waivers)
}

/// Runs every check on files that are already open.
pub fn check_files(files: &Files, destination: Destination<'_>) -> Result<Report> {
    let target = destination.target.or(files.target.as_ref());
    let gpu_code = GpuCodeCheck::new(files);
    let mut findings = gpu_code.check(target);
    let (load_findings, torches) = load_simulation::run(files, destination.site)?;
    findings.extend(load_findings);
    if let Some(target) = target {
        findings.extend(torch_vendor::check(files, &torches, target));
    }
    findings.extend(permissions::check(files));
    findings.extend(gpu_runtimes::check_triton_compiler(files));
    findings.extend(damaged_files::check(files));
    let serves = gpu_code.supported_gpus(|target| torch_vendor::check(files, &torches, target));
    findings.extend(damaged_files::check_unreadable(files)?);
    Ok(Report {
        serves,
        gpu_code: gpu_code.codes_by_path(),
        ..Report::new(target, findings, &files.waivers)?
    })
}
