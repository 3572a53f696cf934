use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::Terminal;
use super::arguments::{BuildArguments, Invocation};
use super::image::site_or_setting;
use super::output::{count, size, table};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::base::event::{Event, Observer};
use crate::base::parallel::both;
use crate::base::target::Target;
use crate::format::oci::{Image, label};
use crate::ops::Context;
use crate::ops::build::{Build, Cluster, Options};
use crate::ops::check::Report;
use crate::ops::export::{Form, write_file, write_layout};
use crate::ops::resolve::file_stem;
use crate::recipe::plan::StepId;
use crate::recipe::spec::Site;
use crate::system::project::Project;
use crate::system::slurm::Allocation;

#[derive(Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag of its own")]
pub struct Make {
    #[command(flatten)]
    spec: BuildArguments,
    /// What to write
    #[arg(
        long = "format",
        value_name = "FORMAT",
        value_delimiter = ',',
        default_value = "oci,sif"
    )]
    formats: Vec<Format>,
    /// Do not run the image's tests
    #[arg(long)]
    no_test: bool,
    /// Do not check that the image will run
    #[arg(long)]
    no_check: bool,
    /// Go on in the folder of each script's last run; the image is marked as not reproducible
    #[arg(long)]
    resume: bool,
    /// Write the finished steps to the first cache
    #[arg(long)]
    cache_write: bool,
    /// Also check the image for this site [default: the spec's `site`]
    #[arg(long)]
    site: Option<String>,
    /// Download here, and run the missing steps as Slurm's jobs; `--jobs` then limits each one's cores
    #[arg(long, conflicts_with = "resume")]
    slurm: bool,
    /// What `--slurm` gives each of its jobs to do
    #[arg(long, hide = true)]
    part: Option<String>,
    #[command(flatten)]
    allocation: Allocation,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// An OCI layout, NAME-TARGET.oci/
    Oci,
    /// An Apptainer image, NAME-TARGET.sif
    Sif,
    /// A squashfs for enroot and pyxis, NAME-TARGET.sqsh
    Sqsh,
}

#[derive(Serialize)]
struct Made {
    images: Vec<MadeImage>,
    /// The labels of the steps that ran.
    ran: Vec<String>,
    cached: usize,
}

#[derive(Serialize)]
struct MadeImage {
    name: String,
    target: Option<Target>,
    digest: Digest,
    oci: Option<String>,
    sif: Option<File>,
    sqsh: Option<File>,
    /// The compressed size of other GPUs' kernel files.
    left_out: u64,
    check: Option<Report>,
    resumed: bool,
}

#[derive(Serialize)]
struct File {
    path: String,
    digest: Digest,
    size: u64,
}

impl Make {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let options = Options {
            is_transient: false,
            skips_tests: self.no_test,
            skips_check: self.no_check,
            writes_cache: self.cache_write,
            resumes: self.resume,
        };
        if let Some(part) = &self.part {
            return self.spec.open(terminal, |invocation, resolved| {
                self.spec.build(invocation, &resolved.variants, options)?.run_part(part)
            });
        }
        ensure!(
            self.slurm || self.allocation.options(&Site::default()).is_empty(),
            Diagnostic::bad_input("the scheduler's options are for `--slurm`")
                .hint("add it, or leave them out")
        );
        let named = self.site.as_deref().map(|name| Project::current().site(name)).transpose()?;
        let made = self.spec.open(terminal, |invocation, resolved| {
            resolved.save(invocation.context)?;
            let build = self.spec.build(invocation, &resolved.variants, options)?;
            // A folder that cannot be made should be found out before the build, not after it.
            fs_err::create_dir_all(&self.spec.out)?;
            let in_jobs = self
                .slurm
                .then(|| self.run_on_slurm(&build, invocation))
                .transpose()?
                .unwrap_or_default();
            let progress = build.run_all()?;

            let image = |number: usize| {
                let image = build.image(number, &progress)?;
                let site = named.as_ref().or(resolved.variants[number].variant.site.as_ref());
                let check =
                    || (!self.no_check).then(|| build.check(number, &image, site)).transpose();
                let target = resolved.variants[number].variant.target.clone();
                let written =
                    self.write(invocation.context, &image, &invocation.order.name, target, check)?;
                Ok(MadeImage { left_out: build.left_out(number, &progress), ..written })
            };
            // A failure of one is no reason to lose the other.
            let images: Result<_> = (0..resolved.variants.len()).map(image).collect();
            let published = build.publish(&progress);
            let images = images.and_then(|images| published.map(|()| images))?;
            let steps = 0..build.plan.steps.len();
            let ran = steps.clone().filter(|&id| {
                in_jobs.contains(&id) || progress.get(id).is_some_and(|done| done.ran)
            });
            let ran: Vec<_> = ran.map(|id| build.plan.label(id)).collect();
            Ok(Made { images, cached: steps.len() - ran.len(), ran })
        })?;
        if made.images.iter().any(|image| image.resumed) {
            let warning = "this build was resumed, and cannot be reproduced; make it without `--resume` to publish it";
            terminal.progress.notify(Event::Warning(warning));
        }
        for image in made.images.iter().filter(|image| image.left_out > 0) {
            let name = file_stem(&image.name, image.target.as_ref());
            let saved = size(image.left_out);
            let note = format!("Left {saved} of other GPUs' kernel files out of {name}");
            terminal.progress.notify(Event::Note(&note));
        }
        terminal.progress.notify(Event::Note(&format!(
            "Ran {}, {} cached",
            count(made.ran.len(), "step"),
            made.cached
        )));
        terminal.output.print(&made)
    }

    /// The jobs run on this cluster, whichever site the spec is for.
    fn run_on_slurm(
        &self,
        build: &Build<'_>,
        invocation: &Invocation<'_>,
    ) -> Result<BTreeSet<StepId>> {
        let site = &site_or_setting(self.site.as_deref())?.unwrap_or_default();
        let mut arguments = self.spec.for_jobs(&invocation.order);
        let skips = [("--no-test", self.no_test), ("--no-check", self.no_check)];
        arguments.extend(skips.iter().filter(|it| it.1).map(|it| it.0.into()));
        build.run_on_slurm(&Cluster {
            site,
            allocation: &self.allocation,
            cpus: self.spec.jobs(),
            arguments,
        })
    }

    /// The SIF is written while `check` runs, and gets its name only if that passes.
    fn write(
        &self,
        context: &Context<'_>,
        image: &Image,
        name: &str,
        target: Option<Target>,
        check: impl FnOnce() -> Result<Option<Report>>,
    ) -> Result<MadeImage> {
        let path = |format, ending: &str| -> Option<PathBuf> {
            let name = format!("{}.{ending}", file_stem(name, target.as_ref()));
            self.formats.contains(&format).then(|| self.spec.out.join(name))
        };
        let file = |format, form: Form, approve: &dyn Fn() -> Result<()>| {
            let Some(path) = path(format, form.ending()) else { return anyhow::Ok(None) };
            let digest = write_file(context, image, form, &path, approve)?;
            let size = fs_err::metadata(&path)?.len();
            Ok(Some(File { path: path.display().to_string(), digest, size }))
        };
        let oci = path(Format::Oci, "oci");
        let (approval, approved) = std::sync::mpsc::channel();
        let check = || {
            let approval = approval;
            let report = check()?;
            oci.iter().try_for_each(|path| write_layout(context.store, image, path))?;
            approval.send(()).ok();
            anyhow::Ok(report)
        };
        let (check, sif) =
            both(check, move || file(Format::Sif, Form::Sif, &|| Ok(approved.recv()?)));
        let check = check?;
        let sif = sif?;
        let sqsh = file(Format::Sqsh, Form::Sqsh, &|| Ok(()))?;
        let oci = oci.map(|path| path.display().to_string());
        Ok(MadeImage {
            name: name.into(),
            target,
            digest: image.digest(),
            oci,
            sif,
            sqsh,
            left_out: 0,
            check,
            resumed: image.config.runtime.labels.contains_key(label::RESUMED),
        })
    }
}

impl Display for Made {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = Vec::new();
        for image in &self.images {
            rows.extend(
                image.oci.clone().map(|path| [path, image.digest.to_string(), String::new()]),
            );
            rows.extend(
                image
                    .sif
                    .iter()
                    .chain(&image.sqsh)
                    .map(|it| [it.path.clone(), it.digest.to_string(), size(it.size)]),
            );
        }
        f.write_str(&table(rows))
    }
}
