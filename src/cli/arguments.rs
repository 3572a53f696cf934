//! The arguments that the commands on a spec have in common.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, FromArgMatches};

use super::Terminal;
use super::image::parse_targets;
use crate::base::diagnostic::Diagnostic;
use crate::base::shell_quoting;
use crate::ops::Context;
use crate::ops::build::{self, Build, CacheAddress};
use crate::ops::bundle::{self, BuildRequest};
use crate::ops::resolve::{LockedVariant, Policy, Resolved, resolve};
use crate::recipe::spec::Selection;
use crate::system::project::FoundSpec;

pub const DEFAULT_OUT: &str = "out";
/// The repository of the `registry` setting that holds finished steps.
const TEAM_CACHE: &str = "imgbuild-cache";

/// Which images are meant.
#[derive(Args)]
pub struct SpecArguments {
    /// A spec's name, a path to one, or a bundle
    spec: String,
    /// Only this GPU target, listed in the spec or not; may be repeated
    #[arg(long = "gpu", value_name = "TARGET", value_delimiter = ',')]
    gpus: Vec<String>,
    /// Give a variable another value
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = assignment)]
    overrides: Vec<(String, String)>,
    /// Leave this layer out; may be repeated
    #[arg(long, value_name = "LAYER", value_delimiter = ',')]
    without: Vec<String>,
    /// What to call the image [default: the spec's name]
    #[arg(long, value_parser = file_name)]
    name: Option<String>,
    /// Fail if the lock is missing or out of date
    #[arg(long)]
    locked: bool,
    /// Fail instead of using the network
    #[arg(long)]
    offline: bool,
    /// How many steps, threads and compile jobs to use [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
}

/// Which images are meant, and how they are built.
#[derive(Args)]
pub struct BuildArguments {
    #[command(flatten)]
    spec: SpecArguments,
    /// The folder for the images
    #[arg(short, long = "output", value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
    /// Take finished steps from this folder or `docker://REGISTRY/REPOSITORY`; may be repeated
    #[arg(long = "cache", value_name = "REF")]
    caches: Vec<String>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

pub fn file_name(text: &str) -> Result<String, &'static str> {
    let is_name = !matches!(text, "" | "." | "..") && !text.contains(['/', ':']);
    is_name
        .then(|| text.into())
        .ok_or("expected a file name with no `/` or `:`; `-o` sets the folder")
}

/// A spec that has been found and locked.
pub struct Invocation<'a> {
    pub context: &'a Context<'a>,
    pub found: &'a FoundSpec,
    pub order: BuildRequest,
}

impl SpecArguments {
    pub fn open<T>(
        &self,
        terminal: &Terminal,
        out: &Path,
        work: impl FnOnce(&Invocation<'_>, Resolved) -> Result<T>,
    ) -> Result<T> {
        self.with_engine(terminal, |context| self.open_with(context, out, work))
    }

    fn with_engine<T>(
        &self,
        terminal: &Terminal,
        work: impl FnOnce(&Context<'_>) -> Result<T>,
    ) -> Result<T> {
        terminal.with_engine(self.jobs, self.offline, work)
    }

    fn open_with<T>(
        &self,
        context: &Context<'_>,
        out: &Path,
        work: impl FnOnce(&Invocation<'_>, Resolved) -> Result<T>,
    ) -> Result<T> {
        let path = Path::new(&self.spec);
        let (opened, found);
        let (found, mut order) = if bundle::is_bundle(path) {
            opened = bundle::open(context, path)?;
            (&opened.found, opened.order.clone())
        } else {
            found = FoundSpec::find(&self.spec)?;
            (&found, BuildRequest { name: found.spec.name.clone(), ..BuildRequest::default() })
        };
        order.name =
            file_name(self.name.as_ref().unwrap_or(&order.name)).map_err(Diagnostic::bad_input)?;
        order.set.extend(self.overrides.iter().cloned());
        order.without.extend(self.without.iter().cloned());
        if !self.gpus.is_empty() {
            order.gpus.clone_from(&self.gpus);
        }
        let selection = Selection {
            targets: parse_targets(&order.gpus)?,
            variables: order.set.clone(),
            without: order.without.clone(),
        };
        let policy =
            if self.locked || found.bundle.is_some() { Policy::Frozen } else { Policy::AsNeeded };
        let resolved = resolve(
            context,
            found,
            &selection,
            policy,
            (out, &order.name),
            &|locked, layer, known| build::probe(context, locked, layer, known),
        )?;
        work(&Invocation { context, found, order }, resolved)
    }
}

impl BuildArguments {
    pub fn open<T>(
        &self,
        terminal: &Terminal,
        work: impl FnOnce(&Invocation<'_>, Resolved) -> Result<T>,
    ) -> Result<T> {
        self.spec.open(terminal, &self.out, work)
    }

    /// The argument that names the spec, and the targets.
    pub fn subject(&self) -> (&str, &[String]) {
        (&self.spec.spec, &self.spec.gpus)
    }

    pub fn with_engine<T>(
        &self,
        terminal: &Terminal,
        work: impl FnOnce(&Context<'_>) -> Result<T>,
    ) -> Result<T> {
        self.spec.with_engine(terminal, work)
    }

    /// Whether the user has asked for another image than the spec's own.
    pub fn departs(&self) -> bool {
        let SpecArguments { overrides, without, name, .. } = &self.spec;
        !overrides.is_empty() || !without.is_empty() || name.is_some()
    }

    /// Plans the build that an image records as `words`, of its recipes in `project`.
    pub fn rebuild<T>(
        context: &Context<'_>,
        (project, words): (&Path, &[String]),
        options: build::Options,
        work: impl FnOnce(&Build<'_>) -> Result<T>,
    ) -> Result<T> {
        let command = SpecArguments::augment_args(clap::Command::new("make").no_binary_name(true));
        let recorded = SpecArguments::from_arg_matches(&command.try_get_matches_from(words)?)?;
        let spec = project.join(&recorded.spec).display().to_string();
        let spec = SpecArguments { spec, locked: true, ..recorded };
        let this = Self { spec, out: project.join(DEFAULT_OUT), caches: Vec::new() };
        let options = build::Options { is_transient: true, ..options };
        this.spec.open_with(context, &this.out, |invocation, resolved| {
            work(&this.build(invocation, &resolved.variants, options)?)
        })
    }

    pub fn build<'a>(
        &self,
        Invocation { context, found, order }: &Invocation<'a>,
        variants: &'a [LockedVariant],
        options: build::Options,
    ) -> Result<Build<'a>> {
        let mut caches = self.caches.iter().map(|it| it.parse()).collect::<Result<Vec<_>, _>>()?;
        caches.extend(context.config.in_registry(TEAM_CACHE)?.map(CacheAddress::Registry));
        ensure!(
            !options.writes_cache || !caches.is_empty(),
            Diagnostic::bad_input("there is no cache to write to")
                .hint("add `--cache REF`, or set `registry` in config.toml")
        );
        let origin =
            if found.bundle.is_some() { Path::new(&self.spec.spec) } else { &found.lock_path };
        let mut rebuild = vec![
            format!("./{}", found.spec_in_project().display()),
            "--name".into(),
            order.name.clone(),
        ];
        rebuild.extend(departures(order));
        let naming = build::Naming {
            title: order.name.clone(),
            identity: format!("{} {}", std::path::absolute(origin)?.display(), order.name),
            shell_arguments: shell_quoting::words(&self.repeat(order, options.resumes)),
            rebuild_arguments: rebuild,
        };
        Build::new(context, variants, caches, options, naming)
    }

    /// The arguments that give a job the same plan, with no network.
    pub fn for_jobs(&self, order: &BuildRequest) -> Vec<String> {
        let gpus = order.gpus.iter().flat_map(|gpu| ["--gpu".into(), gpu.clone()]);
        self.repeat(order, false).into_iter().chain(gpus).chain(["--offline".into()]).collect()
    }

    pub fn jobs(&self) -> Option<usize> {
        self.spec.jobs.map(NonZero::get)
    }

    /// The arguments that select the same spec and lock again, apart from the target.
    fn repeat(&self, order: &BuildRequest, resumes: bool) -> Vec<String> {
        let mut words = vec![self.spec.spec.clone()];
        words.extend(departures(order));
        words.extend(resumes.then(|| "--resume".into()));
        words.extend(self.spec.name.iter().flat_map(|name| ["--name".into(), name.clone()]));
        if self.out.as_os_str() != DEFAULT_OUT {
            words.extend(["-o".into(), self.out.display().to_string()]);
        }
        words
    }
}

/// The flags by which a build departs from its spec.
fn departures(BuildRequest { set, without, .. }: &BuildRequest) -> impl Iterator<Item = String> {
    let set = set.iter().flat_map(|(name, value)| ["--set".into(), format!("{name}={value}")]);
    set.chain(without.iter().flat_map(|layer| ["--without".into(), layer.clone()]))
}
