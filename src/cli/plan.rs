use std::fmt::{self, Display};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::BuildArguments;
use super::output::table;
use crate::build::{Forecast, Options};
use crate::diagnostic::quoted_list;
use crate::event::{Event, Observer};
use crate::target::Target;

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    spec: BuildArguments,
    /// Leave the image's tests out
    #[arg(long)]
    no_test: bool,
    /// Count the results of `make --resume` as cached
    #[arg(long)]
    resume: bool,
}

#[derive(Serialize)]
struct Planned {
    steps: Vec<PlannedStep>,
}

#[derive(Serialize)]
struct PlannedStep {
    label: String,
    layer: String,
    kind: &'static str,
    targets: Vec<Target>,
    /// Positions in `steps`.
    sees: Vec<usize>,
    /// `cached`, `fetch`, `run` or `maybe`.
    status: &'static str,
    reasons: Vec<String>,
}

impl Plan {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let steps = self.spec.open(terminal, |invocation, resolved| {
            for file in resolved.files.iter().filter(|file| file.changed) {
                terminal
                    .progress
                    .notify(Event::Note(&format!("`make` will write {}", file.path.display())));
            }
            let build = self.spec.build(
                invocation,
                &resolved.variants,
                Options { skips_tests: self.no_test, resumes: self.resume, ..Options::default() },
            )?;
            let planned = |(id, forecast)| {
                let (status, reasons) = match forecast {
                    Forecast::Cached => ("cached", Vec::new()),
                    Forecast::Fetched => ("fetch", Vec::new()),
                    Forecast::Runs(reasons) => ("run", reasons),
                    Forecast::Follows(steps) => {
                        let steps = quoted_list(steps.into_iter().map(|id| build.plan.label(id)));
                        ("maybe", vec![format!("if the output of {steps} changes")])
                    }
                };
                let step: &crate::plan::Step = &build.plan.steps[id];
                PlannedStep {
                    label: build.plan.label(id),
                    layer: step.layer.clone(),
                    kind: step.action.kind(),
                    targets: step.variants.values().filter_map(|it| it.target.clone()).collect(),
                    sees: step.sees.clone(),
                    status,
                    reasons,
                }
            };
            Ok(build.forecast()?.into_iter().enumerate().map(planned).collect())
        })?;
        terminal.output.print(&Planned { steps })
    }
}

impl Display for Planned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&table(
            self.steps.iter().map(|it| [it.status.into(), it.label.clone(), it.reasons.join("; ")]),
        ))
    }
}
