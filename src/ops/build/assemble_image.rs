//! Puts a variant's outputs together as an OCI image.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Build, Naming, StepResults};
use crate::base::diagnostic::Diagnostic;
use crate::format::oci::{Blob, Config, History, Image, RootFs, Runtime, label};
use crate::format::tree::EPOCH;
use crate::ops::thin::thin_image;
use crate::recipe::plan::{Action, Step};
use crate::recipe::spec::Variant;

/// Container runtimes cannot mount more blobs than this.
const MAX_BLOBS: usize = 127;

impl Build<'_> {
    /// Refuses an image with too many blobs before it is built. A step counts as one blob, or as two if
    /// it has kernel files. Only an output that is split by size can make the image taller than that.
    pub(super) fn check_planned_layer_counts(&self) -> Result<()> {
        for (locked, planned) in self.variants.iter().zip(&self.plan.images) {
            let in_base = locked.base.as_ref().map_or(0, |base| base.image.manifest.layers.len());
            let ids: BTreeSet<_> = planned.stack.iter().copied().collect();
            let blobs = |step: &Step| match step.action {
                Action::Image(_) => in_base,
                _ if step.kernel_files.is_empty() => 1,
                _ => 2,
            };
            let count = ids.into_iter().map(|id| blobs(&self.plan.steps[id])).sum();
            check_layer_count(count, in_base)?;
        }
        Ok(())
    }

    /// The image of the variant at position `index`, as it is shipped.
    pub fn image(&self, index: usize, step_results: &StepResults) -> Result<Image> {
        self.thinned(index, &self.whole_image(index, step_results)?)
    }

    /// Thins the image of the variant at `index`, if the spec or the user asks for that.
    pub fn thinned(&self, index: usize, whole: &Image) -> Result<Image> {
        let variant = &self.variants[index].variant;
        thin_image(
            self.context,
            whole,
            variant.target.as_ref(),
            self.options.thin.unwrap_or(variant.thin),
        )
    }

    /// Assembles the outputs of the variant at `index`.
    pub fn whole_image(&self, index: usize, step_results: &StepResults) -> Result<Image> {
        let locked = &self.variants[index];
        let planned = &self.plan.images[index];
        let base = locked.base.as_ref().map(|base| base.image.config.clone()).unwrap_or_default();
        let created = Some(jiff::Timestamp::from_second(EPOCH.into())?.to_string());

        let mut blobs: Vec<Blob> = Vec::new();
        let mut history = base.history_of_blobs();
        for (height, &id) in planned.stack.iter().enumerate() {
            let output = step_results.output(id);
            // An output that is stacked twice counts only where it is highest.
            if planned.stack[height + 1..].iter().any(|&above| step_results.output(above) == output)
            {
                continue;
            }
            let output = output.for_target(locked.variant.target.as_ref());
            blobs.extend_from_slice(&output.blobs);
            // A base image brings its own history.
            if !output.is_complete_image {
                let step_name = &self.plan.steps[id].variants[&index].name;
                let entry = History {
                    created: created.clone(),
                    created_by: created_by(step_name),
                    empty_layer: false,
                };
                history.extend(std::iter::repeat_n(entry, output.blobs.len()));
            }
        }
        check_layer_count(blobs.len(), base.rootfs.diff_ids.len())?;

        let mut runtime = runtime_config(&locked.variant, base.runtime, &self.naming)?;
        runtime.env = self
            .activated_env(&planned.env, &planned.stack, step_results)?
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        if planned.stack.iter().any(|&id| step_results.output(id).is_resumed) {
            runtime.labels.insert(label::RESUMED.into(), "true".into());
        }
        let rootfs = RootFs {
            kind: "layers".into(),
            diff_ids: blobs.iter().map(|blob| blob.diff_id).collect(),
        };
        let config = Config { created, runtime, rootfs, history, ..Config::default() };
        Image::new(config, &blobs)
    }

    /// The size in bytes of the other GPUs' kernel files, which the variant at `index` does not ship.
    pub fn omitted_kernel_bytes(&self, index: usize, step_results: &StepResults) -> u64 {
        let target = self.variants[index].variant.target.as_ref();
        let outputs = self.plan.images[index].stack.iter().map(|&id| step_results.output(id));
        outputs.map(|output| output.size() - output.for_target(target).size()).sum()
    }
}

fn check_layer_count(count: usize, in_base: usize) -> Result<()> {
    ensure!(
        count <= MAX_BLOBS,
        Diagnostic::failure(format!(
            "the image would have {count} layers, {in_base} of them from its base, and runtimes allow {MAX_BLOBS}"
        ))
        .hint("merge some small layers into one")
    );
    Ok(())
}

/// How an image's history names the step that made a blob.
pub fn created_by(step_name: &str) -> String {
    format!("{}{step_name}", History::STEP_PREFIX)
}

/// Applies the variant's start-up settings and labels to the base image's `runtime`.
fn runtime_config(variant: &Variant, mut runtime: Runtime, naming: &Naming) -> Result<Runtime> {
    let startup = variant.startup()?;
    runtime.entrypoint = startup.entrypoint.unwrap_or(runtime.entrypoint);
    runtime.cmd = startup.cmd.unwrap_or(runtime.cmd);
    runtime.working_dir = startup.workdir.unwrap_or(runtime.working_dir);

    if let Some(level) = runtime.labels.get_mut(label::THIN) {
        *level = "base".into();
    }
    let tests: Vec<_> = variant.shipped().iter().flat_map(|layer| &layer.tests).collect();
    let mut waivers = runtime.waivers()?;
    waivers.extend(variant.shipped().iter().flat_map(|layer| layer.waivers.clone()));
    let mut rebuild = naming.rebuild_arguments.clone();
    if let Some(target) = &variant.target {
        rebuild.extend(["--gpu".into(), target.to_string()]);
        runtime.labels.insert(label::TARGET.into(), target.to_string());
    }
    // These replace the base image's labels, even where this image has no value.
    let labels = [
        (label::TITLE, Some(naming.title.clone())),
        (label::RECIPE, Some(serde_json::to_string(&rebuild)?)),
        (label::DESCRIPTION, variant.description.clone()),
        (label::TESTS, (!tests.is_empty()).then_some(serde_json::to_string(&tests)?)),
        (label::WAIVERS, (!waivers.is_empty()).then_some(serde_json::to_string(&waivers)?)),
        (label::VERSION, Some(env!("CARGO_PKG_VERSION").into())),
    ];
    for (label, value) in labels {
        match value {
            Some(value) => runtime.labels.insert(label.into(), value),
            None => runtime.labels.remove(label),
        };
    }
    runtime.labels.extend(startup.labels);
    Ok(runtime)
}
