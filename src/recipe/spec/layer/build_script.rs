//! A layer's `[build]` table: its script, `per_gpu`, and the resources that it needs.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Environment, Result, environment};
use crate::base::target::Target;
use crate::recipe::spec::TOP_LAYER;
use crate::recipe::spec::keys::{self, Recipe};
use crate::recipe::spec::source::{self, Source};
use crate::recipe::spec::spanned::Text;
use crate::recipe::spec::variables::Scope;

#[derive(Debug, Default)]
pub struct Script {
    pub run: String,
    pub is_per_gpu: bool,
    /// The layer's variables, and the target's if it is `per_gpu`.
    pub variables: BTreeMap<String, String>,
    pub env: Environment,
    pub sources: BTreeMap<String, Source>,
    pub resources: Resources,
}

/// What a script needs of the machine. It is not part of a cache key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub memory_per_job: Option<u64>,
    /// The estimated time on one core.
    pub cost: Option<Duration>,
}

pub(super) fn script(
    layer: &str,
    recipe: &Recipe,
    scope: &Scope,
    mut env: BTreeMap<String, String>,
    target: Option<&Target>,
) -> Result<Option<Script>> {
    let build = &recipe.build;
    if let Some(per_gpu) = build.per_gpu.as_ref().filter(|per_gpu| per_gpu.value) {
        let target = target.ok_or_else(|| {
            per_gpu
                .error("this layer is built for each GPU, and the spec names none")
                .hint("list targets in the spec, as in `gpus = [\"sm_80\"]`, or pass `--gpu`")
        })?;
        env.extend(target.build_variables());
    }
    let Some(run) = &build.run else {
        // A spec's `build_needs` also chooses among the layers that provide a name.
        let needs = recipe.build_needs.iter().filter(|_| layer != TOP_LAYER);
        let for_script = recipe.sources.keys().chain(needs).chain(build.env.keys());
        return match for_script.chain(&build.deb).chain(&build.conda).chain(&build.pypi).next() {
            Some(unused) => Err(unused
                .error(format!("`{unused}` is for a build script, and the layer has none"))
                .hint("add `run` under `[build]`; only what it writes outside /build is kept")),
            None => Ok(None),
        };
    };
    if let Some(name) = env.keys().find(|name| run.contains(&format!("{{{{{name}}}}}"))) {
        return Err(run.error(format!("`{{{{{name}}}}}` is not replaced in a script")).hint(
            format!("write `\"${name}\"`: a layer's variables are in its script's environment"),
        ));
    }
    Ok(Some(Script {
        run: run.value.clone(),
        is_per_gpu: build.per_gpu.as_ref().is_some_and(|per_gpu| per_gpu.value),
        variables: env,
        env: environment(&build.env, scope)?,
        sources: source::evaluate_all(&recipe.sources, scope)?,
        resources: resources(build, scope)?,
    }))
}

fn resources(build: &keys::Build, scope: &Scope) -> Result<Resources> {
    let mut resources = Resources::default();
    if let Some(text) = &build.memory_per_job {
        resources.memory_per_job = Some(parse_memory(&scope.expand(text)?)?);
    }
    if let Some(text) = &build.cost {
        resources.cost = Some(parse_duration(&scope.expand(text)?)?);
    }
    Ok(resources)
}

fn parse_memory(text: &Text) -> Result<u64> {
    match text.parse() {
        Ok(bytesize::ByteSize(bytes)) if bytes >= 1_000_000 => Ok(bytes),
        _ => Err(text
            .error(format!("`{text}` is not an amount of memory"))
            .hint("write `3GiB` or `500MB`")),
    }
}

fn parse_duration(text: &Text) -> Result<Duration> {
    let signed = text.parse::<jiff::SignedDuration>().ok();
    signed.and_then(|duration| duration.try_into().ok()).ok_or_else(|| {
        text.error(format!("`{text}` is not a length of time"))
            .hint("write `20h` or `80 min`, for one core")
    })
}
