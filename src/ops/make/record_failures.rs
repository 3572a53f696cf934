//! Records which variants have failed or passed their tests and their check, for `run`, `job` and `push`.

use anyhow::Result;

use super::MakeRequest;
use crate::base::event::{Event, Observer};
use crate::image::known_failures::{Failure, Gate};
use crate::ops::build::Build;
use crate::ops::locked_spec::LockedSpec;

pub struct FailureRecorder<'a> {
    pub request: &'a MakeRequest,
    pub spec: &'a LockedSpec<'a>,
    pub build: &'a Build<'a>,
    pub observer: &'a dyn Observer,
}

impl FailureRecorder<'_> {
    /// For a build whose steps have ended in an error. Only a test or a check counts against an image.
    pub fn failed_steps(&self) {
        for (index, gate) in self.build.failed_gates() {
            self.failed(index, gate);
        }
    }

    /// An error here is only a warning, so that it does not hide the failure itself.
    pub fn failed(&self, index: usize, gate: Gate) {
        let record = || {
            let inputs = self.spec.recipe(&self.build.plan, index)?.inputs;
            let target = self.spec.resolved.variants[index].variant.target.as_ref();
            let failure = Failure { inputs, is_accepted: false };
            self.spec.outputs().set_failure(target, gate, Some(failure))
        };
        if let Err(error) = record() {
            self.observer.notify(Event::Warning(&format!("cannot record the failure: {error:#}")));
        }
    }

    /// For a variant that has been written. What it skipped, it may still fail.
    pub fn written(&self, index: usize) -> Result<()> {
        let outputs = self.spec.outputs();
        let inputs = self.spec.recipe(&self.build.plan, index)?.inputs;
        let target = self.spec.resolved.variants[index].variant.target.as_ref();
        for gate in Gate::ALL {
            let is_skipped = match gate {
                Gate::Test => self.request.options.skips_tests,
                Gate::Check => self.request.options.skips_check || self.request.site.is_some(),
            };
            if !is_skipped {
                outputs.set_failure(target, gate, None)?;
            } else if outputs.failure(target, gate, inputs)?.is_some() {
                outputs.set_failure(target, gate, Some(Failure { inputs, is_accepted: true }))?;
            }
        }
        Ok(())
    }
}
