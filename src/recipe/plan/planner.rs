//! Decides what each of a variant's steps sees.
//!
//! dpkg keeps shared state, so deb steps form a chain, and each set of layers gets a chain of its own.
//! All other steps are made once for their layer, and lie on whichever chain is beneath them.

use std::collections::{BTreeMap, BTreeSet};

use super::step::{Action, Input, Step, StepId, Use};
use super::{Plan, PlannedImage, VariantInputs};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::recipe::lock::{BUILT, Lock, Package, SUPPLIED};
use crate::recipe::spec::{
    Ecosystem, Layer, PROJECT_LAYER, Script, Supply, TOP_LAYER, Variant, environment,
    script_environment,
};

type Env = BTreeMap<String, String>;

pub fn plan_image(
    plan: &mut Plan,
    &VariantInputs { variant, lock, base, record }: &VariantInputs<'_>,
    with_tests: bool,
) -> Result<PlannedImage, Diagnostic> {
    let base_env = base.map(|base| base.env.clone()).unwrap_or_default();
    let (floor, own_steps) = Default::default();
    let mut planner = Planner { plan, variant, lock, base_env, floor, own_steps };
    if let Some(base) = base {
        let image =
            planner.add(Step::new("base image", TOP_LAYER, Action::Image(base.digest), &[]));
        planner.floor.push(image);
    }

    let shipped = variant.shipped();
    let env = environment(&planner.base_env, &shipped)?;
    let mut stack = planner.stack(&shipped, None)?;
    // Where nothing is split, variants with equal layers have one finish.
    let is_split = shipped.iter().any(|layer| !layer.kernel_files.is_empty());
    let view = variant.target.clone().filter(|_| is_split);
    let activates = shipped.iter().any(|layer| !layer.conda.image.is_empty());
    let finish = Step::new("finish", TOP_LAYER, Action::Finish { record, activates }, &stack);
    let finish = Step {
        view: view.clone(),
        env: if activates { env.clone() } else { Env::new() },
        ..finish
    };
    stack.push(planner.add(finish));
    for test in shipped.iter().flat_map(|layer| &layer.tests).filter(|_| with_tests) {
        let env = env.clone().into_iter().chain(test.env.clone()).collect();
        let step = Step::new(&test.name, TOP_LAYER, Action::Test { run: test.run.clone() }, &stack);
        planner.add(Step { env, view: view.clone(), ..step });
    }
    Ok(PlannedImage { stack, env })
}

struct Planner<'a> {
    plan: &'a mut Plan,
    variant: &'a Variant,
    lock: &'a Lock,
    base_env: Env,
    /// The base image's step, if there is one.
    floor: Vec<StepId>,
    /// Each layer's steps but those for debs.
    own_steps: BTreeMap<&'a str, Vec<StepId>>,
}

impl<'a> Planner<'a> {
    fn add(&mut self, step: Step) -> StepId {
        let usage = Use { target: self.variant.target.clone(), name: step.name.clone() };
        let steps = &mut self.plan.steps;
        let id = steps.iter().position(|it| it.does_the_same_as(&step)).unwrap_or_else(|| {
            steps.push(step);
            steps.len() - 1
        });
        steps[id].variants.entry(self.plan.images.len()).or_insert(usage);
        id
    }

    /// The steps that add up to `layers`: the base's, then a deb chain, then the rest.
    /// `builder` is the layer whose script will run on them, and whose build-only debs end the chain.
    /// Of a layer that is being planned, only the steps planned so far are in it.
    fn stack(
        &mut self,
        layers: &[&'a Layer],
        builder: Option<&'a Layer>,
    ) -> Result<Vec<StepId>, Diagnostic> {
        let mut stack = self.floor.clone();
        let mut installed = BTreeSet::new();
        let (base, rest): (Vec<_>, Vec<_>) = layers
            .iter()
            .copied()
            .partition(|layer| self.variant.base_layers.contains(&layer.name));
        for group in [base, rest] {
            let mut chain: Vec<_> = group.iter().map(|layer| (*layer, false)).collect();
            if let Some(layer) = builder
                && group.iter().any(|member| member.name == layer.name)
            {
                chain.push((layer, true));
            }
            for (layer, for_build) in chain {
                let mut packages = self.packages(Ecosystem::Deb, layer, for_build);
                packages.extend(layer.supplied(Ecosystem::Deb).map(|it| stand_in(&it.value)));
                packages.retain(|package| installed.insert(package.digest));
                if !packages.is_empty() {
                    stack.push(self.add(step_of(layer, for_build, Action::Deb(packages), &stack)));
                }
            }
            for layer in group {
                stack.extend(self.own_steps(layer)?);
            }
        }
        Ok(stack)
    }

    fn own_steps(&mut self, layer: &'a Layer) -> Result<Vec<StepId>, Diagnostic> {
        if let Some(steps) = self.own_steps.get(layer.name.as_str()) {
            return Ok(steps.clone());
        }
        let mut steps = Vec::new();
        self.own_steps.insert(&layer.name, steps.clone());

        let layers: Vec<_> = self.variant.select(&layer.needs).chain([layer]).collect();
        for ecosystem in [Ecosystem::Conda, Ecosystem::Pypi] {
            if !self.packages(ecosystem, layer, false).is_empty() {
                let sees = self.stack(&layers, None)?;
                let env = environment(&self.base_env, &layers)?;
                steps.push(self.install(ecosystem, layer, false, &sees, &env)?);
                self.own_steps.insert(&layer.name, steps.clone());
            }
        }
        if let Some(script) = &layer.script {
            steps.push(self.script_step(layer, script)?);
            self.own_steps.insert(&layer.name, steps.clone());
        }
        Ok(steps)
    }

    fn script_step(&mut self, layer: &'a Layer, script: &Script) -> Result<StepId, Diagnostic> {
        let layers: Vec<_> = self.variant.select(&layer.sees).chain([layer]).collect();
        let mut sees = self.stack(&layers, Some(layer))?;
        let env = script_environment(&self.base_env, &layers)?;
        for ecosystem in [Ecosystem::Conda, Ecosystem::Pypi] {
            if !self.packages(ecosystem, layer, true).is_empty() {
                sees.push(self.install(ecosystem, layer, true, &sees, &env)?);
            }
        }

        let sources = script.sources.iter().map(|(name, source)| {
            let locked =
                self.lock.sources.iter().find(|it| it.layer == layer.name && it.name == *name);
            let locked = locked.expect("a variant's lock has all its sources");
            (name.clone(), Input::new(source, locked))
        });
        let Script { run, is_per_gpu, demand, .. } = script;
        let action = Action::Script {
            run: run.clone(),
            is_per_gpu: *is_per_gpu,
            demand: *demand,
            sources: sources.collect(),
            listed_as: layer.supplied(Ecosystem::Pypi).next().map(|_| layer.name.clone()),
        };
        Ok(self.add(Step { env, ..step_of(layer, false, action, &sees) }))
    }

    /// Wheels go to the Python that is first on `PATH`. No other variable concerns an installation.
    fn install(
        &mut self,
        ecosystem: Ecosystem,
        layer: &Layer,
        for_build: bool,
        sees: &[StepId],
        env: &Env,
    ) -> Result<StepId, Diagnostic> {
        let packages = self.packages(ecosystem, layer, for_build);
        if ecosystem == Ecosystem::Conda {
            return Ok(self.add(step_of(layer, for_build, Action::Conda(packages), sees)));
        }
        // The step sees each wheel that is built, and nothing of what built it.
        let mut sees = sees.to_vec();
        for package in packages.iter().filter(|package| package.repo == BUILT) {
            let build = self.variant.wheel_build(&package.name, &package.version);
            let builder = build.and_then(|build| self.variant.layer(&build.layer));
            let steps = builder.map(|builder| self.own_steps(builder)).transpose()?;
            sees.push(steps.and_then(|mut steps| steps.pop()).ok_or_else(|| {
                Diagnostic::bad_input(format!(
                    "nothing can build `{}` before `{}` needs it",
                    package.name, layer.name
                ))
                .hint("ask for a version of it that has a wheel")
            })?);
        }
        let env = [("PATH".into(), env["PATH"].clone())].into();
        Ok(self.add(Step { env, ..step_of(layer, for_build, Action::Pypi(packages), &sees) }))
    }

    fn packages(&self, ecosystem: Ecosystem, layer: &Layer, for_build: bool) -> Vec<Package> {
        let resolution = self.lock.resolutions(ecosystem).first();
        let table = resolution.map(|it| if for_build { &it.build_installs } else { &it.installs });
        let mut packages =
            table.and_then(|table| table.get(&layer.name)).cloned().unwrap_or_default();
        if ecosystem == Ecosystem::Pypi && layer.name == PROJECT_LAYER && !for_build {
            let editable = self.variant.expansion.builds.iter().filter(|build| build.editable);
            packages.extend(editable.map(|build| Package::built(&build.name, &build.version)));
        }
        packages
    }
}

fn step_of(layer: &Layer, for_build: bool, action: Action, sees: &[StepId]) -> Step {
    let name =
        format!("{}: {}{}", layer.name, if for_build { "build " } else { "" }, action.kind());
    let kernel_files = if for_build { Vec::new() } else { layer.kernel_files.clone() };
    Step { kernel_files, ..Step::new(&name, &layer.name, action, sees) }
}

/// An empty package, so that dpkg and a later apt know what a layer supplies.
fn stand_in(Supply { name, version, .. }: &Supply) -> Package {
    let path = format!("{name}_{version}");
    let name = name.clone();
    let version = version.clone();
    Package { name, version, repo: SUPPLIED.into(), size: 0, digest: Digest::of(&path), path }
}
