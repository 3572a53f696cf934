use std::fmt::{self, Display};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::arguments::SpecArguments;
use super::output::{Output, table};
use crate::build::Forecast;
use crate::diagnostic::quoted_list;
use crate::event::{Event, Observer};
use crate::target::Target;

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    spec: SpecArguments,
    /// Leave the image's tests out
    #[arg(long)]
    no_test: bool,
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
    /// `cached`, `run` or `maybe`.
    status: &'static str,
    reasons: Vec<String>,
}

impl Plan {
    pub fn run(&self, output: &Output, observer: &dyn Observer) -> Result<()> {
        let steps = self.spec.open(observer, |session, resolved| {
            for file in resolved.files.iter().filter(|file| file.changed) {
                observer.notify(Event::Note(&format!("`make` will write {}", file.path.display())));
            }
            let build = session.build(&resolved.variants, !self.no_test)?;
            let planned = |(id, forecast)| {
                let (status, reasons) = match forecast {
                    Forecast::Cached => ("cached", Vec::new()),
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
            Ok(build.forecast().into_iter().enumerate().map(planned).collect())
        })?;
        output.print(&Planned { steps })
    }
}

impl Display for Planned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&table(
            self.steps.iter().map(|it| [it.status.into(), it.label.clone(), it.reasons.join("; ")]),
        ))
    }
}
