//! `make`: builds a spec's images, tests and checks them, and writes their files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::build::{self, Build, Cluster, StepResults};
use super::check::Report;
use super::export::{FileFormat, write_file, write_layout};
use super::locked_spec::LockedSpec;
use super::request::{BuildRequest, find_site};
use super::{Context, GlobalContext};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::parallel::join;
use crate::base::target::Target;
use crate::format::oci::{Image, label};
use crate::image::outputs::{Format, Outputs};
use crate::recipe::plan::StepId;
use crate::recipe::spec::Site;
use crate::system::project::Project;
use crate::system::slurm::Allocation;

pub struct MakeRequest {
    pub build: BuildRequest,
    pub options: build::Options,
    pub formats: Vec<Format>,
    /// The site to check the images for, in place of the spec's.
    pub site: Option<String>,
    /// Whether the missing steps run as Slurm jobs.
    pub on_slurm: bool,
    pub allocation: Allocation,
}

#[derive(Serialize)]
pub struct MakeResult {
    pub images: Vec<MadeImage>,
    /// The labels of the steps that ran.
    pub ran: Vec<String>,
    /// The number of steps that did not have to run.
    pub cached: usize,
}

#[derive(Serialize)]
pub struct MadeImage {
    pub name: String,
    pub target: Option<Target>,
    pub digest: Digest,
    /// The path of the OCI layout.
    pub oci: Option<String>,
    pub sif: Option<ImageFile>,
    pub sqsh: Option<ImageFile>,
    /// The compressed size of the kernel files that were left out because they are for other GPUs.
    #[serde(rename = "left_out")]
    pub omitted_kernel_bytes: u64,
    pub check: Option<Report>,
    pub resumed: bool,
}

#[derive(Serialize)]
pub struct ImageFile {
    pub path: String,
    pub digest: Digest,
    pub size: u64,
}

pub fn make(global: &GlobalContext<'_>, request: &MakeRequest) -> Result<MakeResult> {
    ensure!(
        request.on_slurm || request.allocation.options(&Site::default()).is_empty(),
        Diagnostic::bad_input("the scheduler's options are for `--slurm`")
            .hint("add it, or leave them out")
    );
    let site = request.site.as_deref().map(|name| Project::current().site(name)).transpose()?;
    global.with_store(request.build.limits, |context| {
        let spec = LockedSpec::open(context, &request.build)?;
        spec.save_lock()?;
        let build = spec.plan(request.options)?;
        // A folder that cannot be made should be found out before the build, not after it.
        fs_err::create_dir_all(&request.build.out)?;
        let ran_in_jobs =
            if request.on_slurm { run_on_slurm(request, &spec, &build)? } else { BTreeSet::new() };
        let step_results = build.run_needed_steps()?;

        let writer = ImageWriter {
            context,
            request,
            spec: &spec,
            build: &build,
            step_results: &step_results,
        };
        let variants = 0..spec.resolved.variants.len();
        let images: Result<_> =
            variants.map(|variant| writer.write(variant, site.as_ref())).collect();
        // The finished steps go to the shared cache even if an image has failed its check.
        let published = build.publish(&step_results);
        let images = images?;
        published?;

        let steps = build.plan.steps.len();
        let has_run = |id: &StepId| {
            ran_in_jobs.contains(id) || step_results.get(*id).is_some_and(|done| done.ran)
        };
        let ran: Vec<_> = (0..steps).filter(has_run).map(|id| build.plan.label(id)).collect();
        Ok(MakeResult { images, cached: steps - ran.len(), ran })
    })
}

/// What one job of `make --slurm` does: it runs the steps that `part` names, and writes no image.
pub fn make_part(global: &GlobalContext<'_>, request: &MakeRequest, part: &str) -> Result<()> {
    global.with_store(request.build.limits, |context| {
        LockedSpec::open(context, &request.build)?.plan(request.options)?.run_slurm_job(part)
    })
}

/// Returns the steps that the jobs ran.
fn run_on_slurm(
    request: &MakeRequest,
    spec: &LockedSpec<'_>,
    build: &Build<'_>,
) -> Result<BTreeSet<StepId>> {
    // The jobs run on this cluster, whichever site the spec is for.
    let site = find_site(request.site.as_deref())?.unwrap_or_default();
    let mut arguments = spec.arguments();
    for target in &spec.request.targets {
        arguments.extend(["--gpu".into(), target.to_string()]);
    }
    arguments.push("--offline".into());
    if request.options.skips_tests {
        arguments.push("--no-test".into());
    }
    if request.options.skips_check {
        arguments.push("--no-check".into());
    }
    let cpus = request.build.limits.jobs.map(usize::from);
    build.run_on_slurm(&Cluster { site: &site, allocation: &request.allocation, cpus, arguments })
}

/// Checks the images of a finished build, and writes them in the formats that were asked for.
struct ImageWriter<'a> {
    context: &'a Context<'a>,
    request: &'a MakeRequest,
    spec: &'a LockedSpec<'a>,
    build: &'a Build<'a>,
    step_results: &'a StepResults,
}

impl ImageWriter<'_> {
    /// The SIF is written while the check runs, and gets its name only if the check passes.
    fn write(&self, index: usize, site: Option<&Site>) -> Result<MadeImage> {
        let variant = &self.spec.resolved.variants[index].variant;
        let image = &self.build.image(index, self.step_results)?;
        let path = |format| self.path(variant.target.as_ref(), format);

        let (pass, passed) = mpsc::channel();
        let check_and_write_layout = move || {
            let report = if self.request.options.skips_check {
                None
            } else {
                Some(self.build.check(index, image, site.or(variant.site.as_ref()))?)
            };
            if let Some(layout) = path(Format::Oci) {
                write_layout(self.context.store, image, &layout)?;
            }
            pass.send(()).ok();
            anyhow::Ok(report)
        };
        let context = self.context;
        let sif_path = path(Format::Sif);
        let write_sif = move || {
            let wait_for_check = || Ok(passed.recv()?);
            sif_path
                .map(|path| write(context, image, FileFormat::Sif, &path, wait_for_check))
                .transpose()
        };
        let (check, sif) = join(check_and_write_layout, write_sif);
        let check = check?;
        let sif = sif?;
        let sqsh = path(Format::Sqsh)
            .map(|path| write(context, image, FileFormat::Sqsh, &path, || Ok(())));

        Ok(MadeImage {
            name: self.spec.name.clone(),
            target: variant.target.clone(),
            digest: image.digest(),
            oci: path(Format::Oci).map(|path| path.display().to_string()),
            sif,
            sqsh: sqsh.transpose()?,
            omitted_kernel_bytes: self.build.omitted_kernel_bytes(index, self.step_results),
            check,
            resumed: image.config.runtime.labels.contains_key(label::RESUMED),
        })
    }

    /// Returns `None` for a format that was not asked for.
    fn path(&self, target: Option<&Target>, format: Format) -> Option<PathBuf> {
        let outputs = Outputs { folder: &self.request.build.out, name: &self.spec.name };
        self.request.formats.contains(&format).then(|| outputs.path(target, format))
    }
}

fn write(
    context: &Context<'_>,
    image: &Image,
    form: FileFormat,
    path: &Path,
    approve: impl FnOnce() -> Result<()>,
) -> Result<ImageFile> {
    let digest = write_file(context, image, form, path, approve)?;
    Ok(ImageFile { path: path.display().to_string(), digest, size: fs_err::metadata(path)?.len() })
}
