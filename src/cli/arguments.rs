//! The arguments that `make`, `plan` and `shell` have in common.

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::build::Build;
use crate::diagnostic::Diagnostic;
use crate::engine::Engine;
use crate::event::Observer;
use crate::project::FoundSpec;
use crate::resolve::{LockedVariant, Policy, Resolved, Selection, resolve};
use crate::shell::quote_if_needed;
use crate::target::Target;

pub const DEFAULT_OUT: &str = "out";

#[derive(Args)]
pub struct SpecArguments {
    /// A spec's name, or a path to one
    spec: String,
    /// Only this GPU target, listed in the spec or not; may be repeated
    #[arg(long = "gpu", value_name = "TARGET", value_delimiter = ',')]
    gpus: Vec<String>,
    /// Give a variable another value
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = assignment)]
    overrides: Vec<(String, String)>,
    /// What to call the image [default: the spec's name]
    #[arg(long, value_parser = file_name)]
    name: Option<String>,
    /// The folder for the images
    #[arg(short, long = "output", value_name = "DIR", default_value = DEFAULT_OUT)]
    pub out: PathBuf,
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

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}

fn file_name(text: &str) -> Result<String, &'static str> {
    let is_name = !matches!(text, "" | "." | "..") && !text.contains(['/', ':']);
    is_name
        .then(|| text.into())
        .ok_or("expected a file name with no `/` or `:`; `-o` sets the folder")
}

/// A spec that has been found and locked.
pub struct Session<'a> {
    pub engine: &'a Engine<'a>,
    /// What its images are called.
    pub name: &'a str,
    arguments: &'a SpecArguments,
    found: &'a FoundSpec,
}

impl SpecArguments {
    pub fn open<T>(
        &self,
        observer: &dyn Observer,
        work: impl FnOnce(&Session<'_>, Resolved) -> Result<T>,
    ) -> Result<T> {
        let targets =
            self.gpus.iter().map(|gpu| gpu.parse()).collect::<Result<Vec<Target>, Diagnostic>>()?;
        let selection = Selection { targets, overrides: self.overrides.iter().cloned().collect() };
        let found = &FoundSpec::find(&self.spec)?;
        let name = self.name.as_ref().unwrap_or(&found.spec.name);
        let policy = if self.locked { Policy::Frozen } else { Policy::AsNeeded };
        Engine::run(self.jobs, self.offline, observer, |engine| {
            let resolved = resolve(engine, found, &selection, policy, (&self.out, name))?;
            work(&Session { engine, name, arguments: self, found }, resolved)
        })
    }

    /// The arguments that select the same spec and lock again, apart from the target.
    fn repeat(&self) -> String {
        let mut words = vec![self.spec.clone()];
        for (name, value) in &self.overrides {
            words.extend(["--set".into(), format!("{name}={value}")]);
        }
        words.extend(self.name.iter().flat_map(|name| ["--name".into(), name.clone()]));
        if self.out.as_os_str() != DEFAULT_OUT {
            words.extend(["-o".into(), self.out.display().to_string()]);
        }
        words.iter().map(|word| quote_if_needed(word)).collect::<Vec<_>>().join(" ")
    }
}

impl<'a> Session<'a> {
    pub fn build(&self, variants: &'a [LockedVariant], with_tests: bool) -> Result<Build<'a>> {
        let identity =
            format!("{} {}", std::path::absolute(&self.found.lock_path)?.display(), self.name);
        Build::new(self.engine, variants, with_tests, identity, self.arguments.repeat())
    }
}
