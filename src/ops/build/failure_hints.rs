//! Says why a step failed, as far as its log tells, and what to do.

use std::path::Path;

use super::Build;
use super::sources::PATCH_FAULT;
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting::quote_if_needed;
use crate::recipe::plan::{Action, StepId};
use crate::recipe::spec::SourceBuild;

const OUT_OF_MEMORY: &str = "it was killed, most likely out of memory; raise `memory_per_job` under `[build]`, or pass fewer `--jobs`";

/// What programs say, and what that means here.
const SYMPTOMS: [(&[&str], &str); 3] = [
    (
        &[
            "Could not resolve",
            "Name or service not known",
            "Network is unreachable",
            "Temporary failure",
            "unable to resolve host",
        ],
        "steps have no network; declare what it downloads under `[sources.NAME]`",
    ),
    (
        &["No matching distribution found"],
        "steps have no network; list the package under `pypi` or `build.pypi`, and give pip `--no-build-isolation --no-deps`",
    ),
    (
        &["Killed signal terminated program", "command failed due to signal", " Killed "],
        OUT_OF_MEMORY,
    ),
];

pub fn source_failure(label: &str, tail: &str) -> Diagnostic {
    let remedy = if !tail.contains(PATCH_FAULT) {
        "check that the file is whole, and is what its name says"
    } else if tail.contains("already") {
        "this version of the source needs no such patch; remove it from `patches`"
    } else {
        "make it anew against this version of the source, with `git diff` or `diff -ru a b`, or remove it from `patches`"
    };
    Diagnostic::failure(format!("cannot prepare the sources of `{label}`")).quote(tail).hint(remedy)
}

/// The lines of a spec that change the build of a package.
fn wheel_advice(build: &SourceBuild, tail: &str) -> String {
    let table = format!("[override.{}]", build.layer);
    if tail.contains("imgbuild-left-this-module-out")
        || build.editable && tail.contains("No such file")
    {
        let source = build.source_name();
        return format!(
            "its build sees only the files that it is known to read; name the others in the spec:\n    {table}\n    sources.{source}.include = [\"PATH\"]"
        );
    }
    format!(
        "if it lacks a library, a tool or a variable, add what applies to the spec:\n    {table}\n    build.deb = [\"libNAME-dev\"]\n    build.pypi = [\"NAME\"]\n    build.env.NAME = \"VALUE\""
    )
}

const AS_GOOD_AS_FULL: u64 = 1 << 20;

impl Build<'_> {
    pub(super) fn script_failure(
        &self,
        id: StepId,
        status: i32,
        tail: &str,
        log: &Path,
    ) -> Diagnostic {
        let step = &self.plan.steps[id];
        let mut shell = format!("imgbuild shell {}", self.naming.shell_arguments);
        if !matches!(step.action, Action::Test { .. } | Action::Finish { .. }) {
            shell = format!("{shell} {}", step.layer);
        }
        if let Some(target) = &self.variant_of(step).variant.target {
            shell = format!("{shell} --gpu {}", quote_if_needed(&target.to_string()));
        }
        let mut problem = format!("`{}` failed with exit status {status}", self.plan.label(id));
        // Many programs say nothing when a write fails.
        let scratch = &self.context.config.scratch;
        if crate::system::host::free_space(scratch).is_some_and(|free| free < AS_GOOD_AS_FULL) {
            problem = format!("{problem}. No space left in `{}`", scratch.display());
        }
        let symptom = SYMPTOMS.iter().find(|(words, _)| words.iter().any(|it| tail.contains(it)));
        let cause = if status == 128 + libc::SIGKILL {
            Some(OUT_OF_MEMORY)
        } else {
            symptom.map(|it| it.1)
        };
        let is_long = matches!(step.action, Action::Script { demand, .. } if demand.cost.is_some());
        let resume = is_long.then_some("`--resume` goes on from what was compiled");
        let mut hints = Vec::from_iter(cause.into_iter().chain(resume).map(String::from));
        let build = self.variant_of(step).variant.built_by(&step.layer);
        if let Some(build) = build.filter(|_| matches!(step.action, Action::Script { .. })) {
            problem = format!(
                "cannot build the Python package `{}` from `{}`: {problem}",
                build.name, build.source
            );
            hints = if cause == Some(OUT_OF_MEMORY) { hints } else { Vec::new() };
            hints.push(wheel_advice(build, tail));
        }
        hints.push(format!("the whole log is at {}", log.display()));
        hints.extend((!self.options.is_transient).then(|| format!("to look around, run: {shell}")));
        hints.into_iter().fold(Diagnostic::failure(problem).quote(tail), Diagnostic::hint)
    }
}
