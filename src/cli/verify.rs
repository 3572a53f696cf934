use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;

use super::Terminal;
use super::arguments::BuildArguments;
use super::image::{ImageArgument, parse_targets};
use super::output::{count, table};
use crate::base::diagnostic::Diagnostic;
use crate::base::digest::Digest;
use crate::ops::build::{Build, Options, Progress};
use crate::ops::bundle;
use crate::ops::compare::{Cause, Difference, DifferingFile};

/// Of each step's. `--json` has them all.
const MOST_FILES: usize = 20;
const OPTIONS: Options = Options {
    skips_tests: true,
    skips_check: true,
    writes_cache: false,
    resumes: false,
    is_transient: false,
};

#[derive(Args)]
#[command(mut_arg("spec", |it| it.value_name("SPEC|IMAGE").help("A spec or a bundle; or a SIF, a layout or a reference, to build from the recipes that it carries")))]
pub struct Verify {
    #[command(flatten)]
    spec: BuildArguments,
}

#[derive(Serialize)]
struct Verified {
    reproducible: bool,
    /// Of the images that were built.
    digests: Vec<Digest>,
    steps: usize,
    differences: Vec<Difference>,
}

impl Verify {
    pub fn run(&self, terminal: &Terminal) -> Result<ExitCode> {
        let subject = self.spec.subject().0;
        let path = Path::new(subject);
        let is_spec = path.extension().is_some_and(|it| it == "toml") || bundle::is_bundle(path);
        let verified = match (!is_spec).then(|| ImageArgument::parse(subject)).transpose()? {
            None | Some(ImageArgument::Name(_)) => self.of_spec(terminal)?,
            Some(image) => self
                .of_image(terminal, &image)
                .with_context(|| format!("cannot verify `{subject}`"))?,
        };
        terminal.output.print(&verified)?;
        Ok(if verified.reproducible { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn of_spec(&self, terminal: &Terminal) -> Result<Verified> {
        self.spec.open(terminal, |invocation, resolved| {
            resolved.save(invocation.context)?;
            let build = self.spec.build(invocation, &resolved.variants, OPTIONS)?;
            let progress = build.run_every_step()?;
            let differences = build.repeat(&Vec::from_iter(build.repeatable()), &progress)?;
            Verified::new(&build, &progress, differences)
        })
    }

    fn of_image(&self, terminal: &Terminal, image: &ImageArgument) -> Result<Verified> {
        let gpus = parse_targets(self.spec.subject().1)?;
        ensure!(
            !self.spec.departs() && gpus.len() < 2,
            Diagnostic::bad_input("an image is built again just as it was made")
                .hint("leave out `--set`, `--without` and `--name`, and name at most one `--gpu`")
        );
        self.spec.with_engine(terminal, |context| {
            let original = image.open(context, gpus.first())?;
let project = context.scratch()?.work()?;
            let words = original.unpack_recipes(&project.path)?;
            let rebuilt = BuildArguments::rebuild(context, (&project.path, &words), OPTIONS, |build| {
                let progress = build.run_every_step()?;
                // A stored result proves nothing: it may be the very one that is in doubt.
                let is_stored = |&id: &usize| progress.get(id).is_some_and(|done| !done.ran);
                let stored = Vec::from_iter(build.repeatable().filter(is_stored));
                let mut differences = build.repeat(&stored, &progress)?;
                differences.extend(original.differences(context, &build.image(0, &progress)?)?);
                Verified::new(build, &progress, differences)
            });
            rebuilt.map_err(|mut error| {
                if let Some(diagnostic) = error.downcast_mut::<Diagnostic>().filter(|it| it.place.is_some()) {
                    diagnostic.hints.push("an image carries no local base, and no source from outside `layers/` and `specs/`; with those, verify its spec".into());
                }
                error
            })
        })
    }
}

impl Verified {
    fn new(build: &Build<'_>, progress: &Progress, differences: Vec<Difference>) -> Result<Self> {
        let digests =
            (0..build.plan.images.len()).map(|it| Ok(build.image(it, progress)?.digest()));
        Ok(Self {
            reproducible: differences.is_empty(),
            digests: digests.collect::<Result<_>>()?,
            steps: build.repeatable().count(),
            differences,
        })
    }
}

impl Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Difference { step, files } in &self.differences {
            writeln!(f, "differs: {step}")?;
            let row = |DifferingFile { file, cause }: &DifferingFile| {
                let cause = cause.map(|it| format!("likely {}", it.advice().0));
                [format!("  {}", file.change), format!("/{}", file.path), cause.unwrap_or_default()]
            };
            f.write_str(&table(files.iter().take(MOST_FILES).map(row)))?;
            if files.len() > MOST_FILES {
                writeln!(f, "  and {} more", files.len() - MOST_FILES)?;
            }
        }
        let causes = self.differences.iter().flat_map(|it| &it.files).filter_map(|it| it.cause);
        for (cause, remedy) in BTreeSet::from_iter(causes).into_iter().map(Cause::advice) {
            writeln!(f, "For {cause}: {remedy}")?;
        }
        if self.reproducible {
            self.digests.iter().try_for_each(|digest| writeln!(f, "{digest}"))?;
            writeln!(f, "Reproduced: {} gave the same bytes", count(self.steps, "step"))
        } else {
            writeln!(f, "Not reproduced")
        }
    }
}
