use std::fmt::{self, Display};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::BuildArguments;
use super::output::table;
use crate::base::diagnostic::quoted_list;
use crate::base::event::{Event, Observer};
use crate::base::target::Target;
use crate::ops::build::{Explanation, Options};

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
            let planned = |(id, explain)| {
                let (status, reasons) = match explain {
                    Explanation::Cached => ("cached", Vec::new()),
                    Explanation::Fetched => ("fetch", Vec::new()),
                    Explanation::Runs(reasons) => ("run", reasons),
                    Explanation::Follows(steps) => {
                        let steps = quoted_list(steps.into_iter().map(|id| build.plan.label(id)));
                        ("maybe", vec![format!("if the output of {steps} changes")])
                    }
                };
                let step: &crate::recipe::plan::Step = &build.plan.steps[id];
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
            Ok(build.explain()?.into_iter().enumerate().map(planned).collect())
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
