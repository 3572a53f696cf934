//! A shell in a step's sandbox. Nothing that is done there is stored.

use std::collections::BTreeSet;

use anyhow::Result;
use bstr::ByteSlice;

use super::Build;
use super::sandbox_task::{Task, script_path};
use super::sources::INCOMING;
use super::step::environment;
use crate::base::event::Event;
use crate::recipe::plan::{Action, Step, StepId};
use crate::storage::sandbox::Sandbox;
use crate::system::host;

impl Build<'_> {
    /// Enters the step of `layer` that failed, or else its script's sandbox. With no layer, it enters
    /// the first variant's finished image. Returns the command's exit status.
    pub fn shell(&self, layer: Option<&str>, command: &[String]) -> Result<i32> {
        let cached = self.lookup(&BTreeSet::new())?.progress;
        let steps = &self.plan.steps;
        let is_candidate = |step: &Step| match (&step.action, layer) {
            (Action::Test { .. } | Action::Finish { .. }, layer) => layer.is_none(),
            (_, layer) => layer == Some(&step.layer),
        };
        let has_failed = |id: &StepId| {
            self.key(*id, &cached).is_some()
                && self.failed_path(&steps[*id], &cached).is_ok_and(|it| it.exists())
        };
        let mut candidates = (0..steps.len()).filter(|&id| is_candidate(&steps[id]));
        let failed = candidates.clone().find(has_failed).filter(|&id| cached.get(id).is_none());
        let script = candidates.find(|&id| matches!(steps[id].action, Action::Script { .. }));
        let step = failed.or(script).map_or_else(|| self.finished_image(), |id| steps[id].clone());

        let progress = self.run(&step.sees.iter().copied().collect())?;
        let fresh = self.context.scratch()?.work()?;
        let folder =
            if failed.is_some() { self.failed_path(&step, &progress)? } else { fresh.path.clone() };
        let mut sandbox = Sandbox::new(&folder, &self.lowers(&step, &progress)?)?;
        let mut env =
            self.activated(&environment(&step, self.context.jobs.get()), &step.sees, &progress)?;
        if failed.is_none() {
            self.context.fetcher.fetch_all(&self.downloads(&step)?)?;
            if let Some(sources @ Task::Sources(_)) =
                self.stage(&step, &mut sandbox)?.into_iter().next()
            {
                // A patch that does not apply is a reason to come here.
                let mut log = Vec::new();
                if sandbox.run(&self.job(sources), &env, &mut log)? != 0 {
                    let warning =
                        format!("{}\nthe sources are in {INCOMING}/", log.trim().as_bstr());
                    self.context.observer.notify(Event::Warning(&warning));
                }
            }
        }

        let run = match &step.action {
            Action::Script { run, .. } => Some(run.clone()),
            _ => None,
        };
        if command.is_empty() {
            let state = if failed.is_some() { "as it failed" } else { "before it runs" };
            let note = match &run {
                Some(_) => {
                    format!("Entering `{}` {state}. Its script is {}", step.name, script_path())
                }
                None => format!("Entering `{}`", step.name),
            };
            self.context.observer.notify(Event::Note(&note));
            env.extend(host::text_variable("TERM").map(|term| ("TERM".into(), term)));
        }
        sandbox.run_on_terminal(&self.job(Task::Shell { run, command: command.into() }), &env)
    }

    /// A step that sees what a test sees.
    fn finished_image(&self) -> Step {
        let image = &self.plan.images[0];
        let step = Step::new("the image", "", Action::Test { run: String::new() }, &image.stack);
        Step { env: image.env.clone(), view: self.variants[0].variant.target.clone(), ..step }
    }
}
