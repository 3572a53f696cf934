//! Runs a package's build backend only to learn the package's metadata. That run is cached like any step.

use anyhow::{Context as _, Result};

use super::{Build, Naming, Options};
use crate::ops::Context;
use crate::ops::resolve::LockedVariant;
use crate::recipe::plan::{Action, Step};
use crate::recipe::spec::{BUILT_FOLDER, DESCRIBE_VARIABLE};

/// Runs the script of `layer` and returns its JSON report. The script is told which build requirements
/// are installed already.
pub fn read_package_metadata(
    context: &Context<'_>,
    locked: &LockedVariant,
    layer: &str,
    build_requirements: &[String],
) -> Result<Vec<u8>> {
    let options =
        Options { skips_tests: true, skips_check: true, is_transient: true, ..Options::default() };
    let naming = Naming {
        title: layer.into(),
        identity: format!("metadata of {layer}"),
        shell_arguments: String::new(),
        rebuild_arguments: Vec::new(),
    };
    let mut build = Build::new(context, std::slice::from_ref(locked), Vec::new(), options, naming)?;
    let is_layer_script =
        |step: &Step| step.layer == layer && matches!(step.action, Action::Script { .. });
    let id =
        build.plan.steps.iter().position(is_layer_script).context("the layer has no script")?;
    let step = &mut build.plan.steps[id];
    step.name = format!("{layer}: metadata");
    step.env.insert(DESCRIBE_VARIABLE.into(), serde_json::to_string(build_requirements)?);
    let step_results = build.run(&[id].into())?;
    let files = context.store.stack(&step_results.output(id).blobs)?;
    files.read(format!("{BUILT_FOLDER}/{layer}/report.json"))?.context("the script left no report")
}
