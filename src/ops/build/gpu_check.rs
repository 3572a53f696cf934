//! Stops a build whose step or image would not run on its GPU.

use anyhow::{Context, Result, ensure};

use super::{Build, pip_check};
use crate::base::diagnostic::Diagnostic;
use crate::base::event::Event;
use crate::base::parallel::lock;
use crate::format::oci::Image;
use crate::image::outputs::file_stem;
use crate::ops::check::{self, Destination, Finding, Level, Report, Verdict};
use crate::recipe::plan::{Action, StepId};
use crate::recipe::spec::Site;
use crate::storage::store::Output;

const WAIVER_HINT: &str = "if a finding is no fault, say so in a layer: `[[waive]]` with its `check`, its `path` and a `reason`";

impl Build<'_> {
    /// Fails if a per-GPU script ignored its target, before anything is built on its output.
    pub(super) fn check_gpu_code(&self, id: StepId, output: &Output) -> Result<()> {
        let step = &self.plan.steps[id];
        if self.options.skips_check
            || !matches!(step.action, Action::Script { is_per_gpu: true, .. })
        {
            return Ok(());
        }
        let variant = &self.variant_of(step).variant;
        let target = variant.target.as_ref().context("a per-GPU step has a target")?;
        let waivers = variant.layers.iter().flat_map(|layer| layer.waivers.clone()).collect();
        let report =
            check::compiled_for(self.context.store, &output.blobs, &step.name, target, waivers)?;
        ensure_passed(&report, &format!("`{}` made code that does not serve {target}", step.name))
            .inspect_err(|_| _ = lock(&self.rejected_steps).insert(id))
    }

    fn check_requirements(&self, index: usize, image: &Image, name: &str) -> Result<()> {
        let locked = &self.variants[index];
        let variant = &locked.variant;
        let may_have_python_packages = variant.has_python_packages()
            || variant
                .layers
                .iter()
                .any(|layer| layer.script.is_some() || !layer.supplies.is_empty());
        if !may_have_python_packages {
            return Ok(());
        }
        let store = self.context.store;
        let note_key = ("requirements", image.digest());
        let findings: Vec<Finding> = if let Some(cached) = store.note(&note_key) {
            cached
        } else {
            let files = store.stack(&image.blobs())?;
            let findings = pip_check::check(&files, image, locked, &self.plan, index)?;
            store.set_note(&note_key, &findings)?;
            findings
        };
        let (errors, warnings): (Vec<_>, Vec<_>) =
            findings.iter().partition(|finding| finding.level == Level::Error);
        for Finding { message, remedy, .. } in warnings {
            self.context.observer.notify(Event::Warning(&format!("{message}; {remedy}")));
        }
        ensure!(
            errors.is_empty(),
            Diagnostic::failure(format!("the Python packages of `{name}` do not fit together"))
                .quote(&check::describe(errors))
                .hint(WAIVER_HINT)
        );
        Ok(())
    }

    /// Checks the image of the variant at `index`. The site is ignored if the image is for another GPU.
    pub fn check(&self, index: usize, image: &Image, site: Option<&Site>) -> Result<Report> {
        let target = image.target();
        let site = site.filter(|site| site.can_run(target.as_ref()));
        let name = file_stem(&self.naming.title, target.as_ref());
        self.check_requirements(index, image, &name)?;
        let report =
            check::check_image(self.context, image, Destination { target: target.as_ref(), site })?;
        ensure_passed(&report, &format!("`{name}` would not run"))?;
        if let Some(summary) = report.warning_summary() {
            let warning = format!("`{name}` has {summary}, which `imgbuild check` lists");
            self.context.observer.notify(Event::Warning(&warning));
        }
        Ok(report)
    }

    /// Checks an image again after thinning. Only the whole image shows which GPUs a library was
    /// meant for, so this does not replace [`Self::check`].
    pub fn check_thinned(&self, image: &Image, site: Option<&Site>) -> Result<Report> {
        let target = image.target();
        let site = site.filter(|site| site.can_run(target.as_ref()));
        let destination = Destination { target: target.as_ref(), site };
        let report = check::check_image(self.context, image, destination)?;
        let name = file_stem(&self.naming.title, target.as_ref());
        ensure_passed(&report, &format!("`{name}` would not run after thinning"))?;
        Ok(report)
    }
}

/// Whether a check has found a fault in the image, as opposed to being unable to run.
pub fn is_failed_check(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<Diagnostic>()
        .is_some_and(|error| error.hints.iter().any(|hint| hint == WAIVER_HINT))
}

fn ensure_passed(report: &Report, problem: &str) -> Result<()> {
    ensure!(
        report.verdict != Verdict::Failed,
        Diagnostic::failure(problem).quote(&check::describe(report.errors())).hint(WAIVER_HINT)
    );
    Ok(())
}
