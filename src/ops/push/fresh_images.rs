//! Finds the images that `push` sends for a name, and refuses those that their spec has left behind.

use std::path::PathBuf;

use anyhow::{Context as _, Result, bail, ensure};

use crate::base::diagnostic::Diagnostic;
use crate::base::event::Event;
use crate::base::target::Target;
use crate::image::Location;
use crate::image::named_spec::{NamedSpec, listed_targets};
use crate::image::output_record::{Origin, Record, RecordedFile};
use crate::image::outputs::{Format, Outputs};
use crate::ops::freshness::Staleness;
use crate::ops::locked_spec::LockedSpec;
use crate::ops::request::BuildRequest;
use crate::ops::{Context, build};
use crate::system::project::FoundSpec;

#[derive(Default)]
pub struct FreshImages(Vec<(PathBuf, RecordedFile)>);

impl FreshImages {
    /// The image for each of `targets`, or else for every variant. Earlier `formats` are preferred.
    pub fn find(
        context: &Context<'_>,
        outputs: &Outputs<'_>,
        targets: &[Target],
        formats: &[Format],
    ) -> Result<Self> {
        let record = outputs.record(context.observer)?;
        let named = outputs.named_spec(&record)?;
        let is_whole_spec =
            targets.is_empty() && named.as_ref().is_some_and(NamedSpec::has_own_name);
        let targets = match (targets, &named) {
            ([], Some(named)) => all_variants(named, &record)?,
            ([], None) => outputs.usual_targets(&record)?,
            _ => targets.iter().cloned().map(Some).collect(),
        };
        let mut images = Vec::new();
        for target in &targets {
            let target = target.as_ref();
            let file = outputs.require(&record, target, formats)?;
            let path = outputs.path(target, file.format);
            let shown = path.display();
            let staleness = match (&named, &file.origin) {
                (Some(named), _) => compare(context, named, file)
                    .with_context(|| format!("cannot compare `{shown}` with its spec"))?,
                (None, Origin::Unknown(_)) => Some(Staleness::Unrecorded),
                (None, Origin::Made(recipe)) if recipe.spec.is_some() => Some(Staleness::SpecGone),
                (None, _) => None,
            };
            // Making one variant of a whole spec would only lead to the next refusal.
            let make =
                named.as_ref().map(|named| named.make_command(target.filter(|_| !is_whole_spec)));
            let as_it_is = format!("to push that very image, name `{shown}` instead");
            if let Some(staleness) = staleness.or(file.is_resumed.then_some(Staleness::Resumed)) {
                let remedy =
                    make.map_or("make it again".into(), |make| format!("run `{make}` first"));
                bail!(
                    Diagnostic::bad_input(format!("`{shown}` {staleness}"))
                        .hint(remedy)
                        .hint(as_it_is)
                );
            }
            for (gate, failure) in outputs.failures_of(file)? {
                let problem = outputs.describe_failure(file, gate);
                let make = make.as_deref().unwrap_or("imgbuild make");
                ensure!(
                    failure.is_accepted,
                    Diagnostic::bad_input(problem)
                        .hint(format!(
                            "`{make}` shows why, and `--no-{}` accepts the failure",
                            gate.name()
                        ))
                        .hint(as_it_is)
                );
                context.observer.notify(Event::Warning(&problem));
            }
            images.push((path, file.clone()));
        }
        outputs.warn_of_overrides(&record, context.observer);
        Ok(Self(images))
    }

    pub fn locations(&self) -> Vec<Location> {
        self.0.iter().map(|(path, _)| Location::from_path(path)).collect()
    }

    /// Fails if another command has replaced one of the images since they were found.
    pub fn ensure_unchanged(&self) -> Result<()> {
        for (path, file) in &self.0 {
            ensure!(
                file.is_at(path),
                Diagnostic::failure(format!("`{}` was replaced just now", path.display()))
                    .hint("run the command again")
            );
        }
        Ok(())
    }
}

/// The index is replaced, so a spec's own name needs all of the spec's variants. Another name has those
/// that were made under it.
fn all_variants(named: &NamedSpec, record: &Record) -> Result<Vec<Option<Target>>> {
    let listed = listed_targets(&FoundSpec::find(&named.spec)?);
    let made = record.targets(|file| file.belongs_to(&listed));
    Ok(if named.has_own_name() || made.is_empty() { listed } else { made })
}

fn compare(
    context: &Context<'_>,
    named: &NamedSpec,
    file: &RecordedFile,
) -> Result<Option<Staleness>> {
    let spec = LockedSpec::open(context, &BuildRequest::for_variant(named, file.target.as_ref()))?;
    let plan = spec.plan(build::Options::default())?.plan;
    spec.staleness(&plan, file)
}
