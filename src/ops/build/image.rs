//! Puts a variant's outputs together as an OCI image.

use anyhow::{Result, ensure};

use super::{Build, Naming, Progress};
use crate::base::diagnostic::Diagnostic;
use crate::format::oci::{Blob, Config, History, Image, RootFs, Runtime, label};
use crate::format::tree::EPOCH;
use crate::ops::resolve::LockedVariant;

/// What container runtimes can mount.
const MAX_LAYERS: usize = 127;

impl Build<'_> {
    /// The image of variant number `number`.
    pub fn image(&self, number: usize, progress: &Progress) -> Result<Image> {
        let locked = &self.variants[number];
        let planned = &self.plan.images[number];
        let base = locked.base.as_ref().map(|base| base.image.config.clone()).unwrap_or_default();
        let created = Some(jiff::Timestamp::from_second(EPOCH.into())?.to_string());

        let mut blobs: Vec<Blob> = Vec::new();
        let mut history = base.history_of_layers();
        for (height, &id) in planned.stack.iter().enumerate() {
            let output = progress.output(id);
            // An output that is stacked twice counts only where it is highest.
            if planned.stack[height + 1..].iter().any(|&above| progress.output(above) == output) {
                continue;
            }
            let output = output.for_target(locked.variant.target.as_ref());
            blobs.extend_from_slice(&output.blobs);
            let created_by =
                format!("{}{}", History::OURS, self.plan.steps[id].variants[&number].name);
            history.extend(output.blobs.iter().filter(|_| !output.is_whole).map(|_| History {
                created: created.clone(),
                created_by: created_by.clone(),
                empty_layer: false,
            }));
        }
        ensure!(
            blobs.len() <= MAX_LAYERS,
            Diagnostic::failure(format!(
                "the image has {} layers, and runtimes allow {MAX_LAYERS}",
                blobs.len()
            ))
            .hint("merge some small layers into one")
        );

        let mut runtime = runtime(locked, base.runtime, &self.naming)?;
        runtime.env = self
            .activated(&planned.env, &planned.stack, progress)?
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        if planned.stack.iter().any(|&id| progress.output(id).is_resumed) {
            runtime.labels.insert(label::RESUMED.into(), "true".into());
        }
        let rootfs =
            RootFs { kind: "layers".into(), diff_ids: blobs.iter().map(|it| it.diff_id).collect() };
        let config = Config { created, runtime, rootfs, history, ..Config::default() };
        Image::new(config, blobs.iter().map(|blob| blob.descriptor.clone()).collect())
    }

    /// The bytes of other GPUs' kernel files that variant number `number` is spared.
    pub fn left_out(&self, number: usize, progress: &Progress) -> u64 {
        let target = self.variants[number].variant.target.as_ref();
        let outputs = self.plan.images[number].stack.iter().map(|&id| progress.output(id));
        outputs.map(|output| output.size() - output.for_target(target).size()).sum()
    }
}

fn runtime(
    LockedVariant { variant, .. }: &LockedVariant,
    mut runtime: Runtime,
    naming: &Naming,
) -> Result<Runtime> {
    let startup = variant.startup()?;
    runtime.entrypoint = startup.entrypoint.unwrap_or(runtime.entrypoint);
    runtime.cmd = startup.cmd.unwrap_or(runtime.cmd);
    runtime.working_dir = startup.workdir.unwrap_or(runtime.working_dir);

    let tests: Vec<_> = variant.shipped().iter().flat_map(|layer| &layer.tests).collect();
    let mut waivers = runtime.waivers()?;
    waivers.extend(variant.shipped().iter().flat_map(|layer| layer.waivers.clone()));
    let mut rebuild = naming.rebuild_arguments.clone();
    rebuild.extend(variant.target.iter().flat_map(|target| ["--gpu".into(), target.to_string()]));
    let own = [
        (label::TITLE, Some(naming.title.clone())),
        (label::RECIPE, Some(serde_json::to_string(&rebuild)?)),
        (label::DESCRIPTION, variant.description.clone()),
        (label::TESTS, (!tests.is_empty()).then_some(serde_json::to_string(&tests)?)),
        (label::WAIVERS, (!waivers.is_empty()).then_some(serde_json::to_string(&waivers)?)),
        (label::VERSION, Some(env!("CARGO_PKG_VERSION").into())),
    ];
    for (label, value) in own {
        runtime.labels.remove(label);
        runtime.labels.extend(value.map(|value| (label.into(), value)));
    }
    runtime
        .labels
        .extend(variant.target.as_ref().map(|target| (label::TARGET.into(), target.to_string())));
    runtime.labels.extend(startup.labels);
    Ok(runtime)
}
