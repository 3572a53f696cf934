//! The arguments that `run` and `job` have in common.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::Terminal;
use super::arguments::DEFAULT_OUT;
use super::image::{ImageArgument, TargetArguments};
use crate::base::diagnostic::{Diagnostic, quoted_list};
use crate::base::digest::Digest;
use crate::base::shell_quoting::is_identifier;
use crate::base::target::Target;
use crate::format::oci::{Form, Reference};
use crate::image::source::Selector;
use crate::ops::export;
use crate::ops::launch::{Request, Runnable, WritableEnv, installed_runtime};
use crate::ops::pull::{self, Destination};
use crate::recipe::spec::{File, Location, Runtime};
use crate::system::config::Config;

#[derive(Args)]
pub struct LaunchArguments {
    /// A spec that was made, a SIF, or an image reference
    image: String,
    #[command(flatten)]
    target: TargetArguments,
    /// Where `make` put a spec's images
    #[arg(short, long = "output", value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// Show the image a file or folder of this machine; may be repeated
    #[arg(short = 'B', long = "bind", value_name = "PATH[:IN_IMAGE[:ro]]")]
    binds: Vec<String>,
    /// Set a variable, or with no value pass this shell's on; may be repeated
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Run a checkout's Python over the image's compiled files; may be repeated
    #[arg(long = "dev", value_name = "PACKAGE=DIR")]
    checkouts: Vec<String>,
    /// Let `pip install` work: into this folder, or else into one that belongs to the image
    #[arg(long, value_name = "DIR", require_equals = true)]
    #[expect(
        clippy::option_option,
        reason = "it is how clap takes a flag whose value is optional"
    )]
    writable_env: Option<Option<PathBuf>>,
    /// What starts the container [default: the site's, or else the first that is installed]
    #[arg(long)]
    runtime: Option<Runtime>,
    /// Any other option of the runtime, as in `--runtime-option=--userns`; may be repeated
    #[arg(long = "runtime-option", value_name = "OPTION", allow_hyphen_values = true)]
    runtime_options: Vec<String>,
    /// Go ahead with an image that would not run there
    #[arg(long)]
    no_check: bool,
    /// What to run [default: the image's own command]
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl LaunchArguments {
    pub fn request(&self) -> Result<Request> {
        let (site, target) = self.target.site_and_target()?;
        let site = site.unwrap_or_default();
        let word = |word: &OsString| {
            word.to_str().map(String::from).with_context(|| {
                Diagnostic::bad_input(format!(
                    "no runtime can take the argument `{}`, which is not UTF-8",
                    word.display()
                ))
                .hint("put the command into a script, and run that")
            })
        };
        Ok(Request {
            runtime: self
                .runtime
                .or(site.runtime)
                .or_else(installed_runtime)
                .unwrap_or(Runtime::Apptainer),
            runtime_options: self.runtime_options.clone(),
            site: if self.runtime.is_some_and(|it| Some(it) != site.runtime) {
                site.without_runtime()
            } else {
                site
            },
            gpu: target.filter(|_| self.target.names_gpu()),
            skips_check: self.no_check,
            binds: self.binds.iter().map(|it| it.parse()).collect::<Result<_, _>>()?,
            env: self.env.iter().map(|it| variable(it)).collect::<Result<_, _>>()?,
            checkouts: self.checkouts.iter().map(|it| it.parse()).collect::<Result<_, _>>()?,
            writable_env: match &self.writable_env {
                None => WritableEnv::None,
                Some(None) => WritableEnv::OfImage,
                Some(Some(folder)) => WritableEnv::At(std::path::absolute(folder)?),
            },
            command: self.command.iter().map(word).collect::<Result<_>>()?,
        })
    }

    /// The options that ask `run` for the same from any folder.
    pub fn repeat(&self, request: &Request) -> Result<Vec<String>> {
        let site = match request.site.file.as_ref().map(File::location) {
            Some(Location::Disk(path)) => std::path::absolute(path)?.display().to_string(),
            _ => request.site.name.clone(),
        };
        let mut options = vec![("site", site)];
        options.extend(request.gpu.as_ref().map(|gpu| ("gpu", gpu.to_string())));
        options.extend(
            (request.site.runtime != Some(request.runtime))
                .then(|| ("runtime", request.runtime.name().into())),
        );
        options.extend(request.runtime_options.iter().map(|it| ("runtime-option", it.clone())));
        options.extend(request.binds.iter().map(|it| ("bind", it.to_string())));
        // One with no value stays so, and a token stays out of the script.
        options.extend(self.env.iter().map(|it| ("env", it.clone())));
        options.extend(
            request
                .checkouts
                .iter()
                .map(|it| ("dev", format!("{}={}", it.package, it.root.display()))),
        );
        let mut words =
            Vec::from_iter(options.into_iter().map(|(name, value)| format!("--{name}={value}")));
        words.extend(match &request.writable_env {
            WritableEnv::None => None,
            WritableEnv::OfImage => Some("--writable-env".into()),
            WritableEnv::At(folder) => Some(format!("--writable-env={}", folder.display())),
        });
        words.extend(self.no_check.then(|| "--no-check".into()));
        Ok(words)
    }

    /// The image, for the first of `devices` that it has a variant for. Only with `may_pull` can it be
    /// one that has to be turned into a SIF first.
    pub fn image(
        &self,
        terminal: &Terminal,
        runtime: Runtime,
        devices: &[Target],
        may_pull: bool,
    ) -> Result<Runnable> {
        let format = runtime.format();
        let image = match ImageArgument::parse(&self.image)? {
            ImageArgument::Name(name) => return self.made(terminal, &name, format, devices),
            image => image,
        };
        match image {
            ImageArgument::Sif(path) if format != "oci" => Runnable::of_file(&path),
            ImageArgument::Reference(Reference::Local { form: Form::Layout, path, tag: None }) if format == "oci" => open(terminal, &path),
            ImageArgument::Reference(reference) if format == "sif" && may_pull => {
                let pulled = terminal.with_engine(None, false, |context| {
                    let identity = Digest::of_value(&(&self.image, std::env::current_dir()?));
                    let _exclusive = context.store.lock(identity, || ());
                    let path = context.scratch()?.image_path(identity);
                    let at = |_: Option<&Target>| Destination { path, is_named: true };
                    pull::pull(context, &reference, &Selector::Detected(&|| devices.to_vec()), None, export::Form::Sif, at)
                });
                Runnable::of_file(pulled.with_context(|| format!("cannot pull `{}`", self.image))?.path.as_ref())
            }
            _ => bail!(Diagnostic::bad_input(format!("{} needs a `.{format}` here, and `{}` is none", runtime.name(), self.image))
                .hint("`imgbuild make --format` writes each form, and `imgbuild pull` a SIF or a squashfs of any image")),
        }
    }

    fn made(
        &self,
        terminal: &Terminal,
        name: &str,
        format: &str,
        devices: &[Target],
    ) -> Result<Runnable> {
        let mut made = ImageArgument::variants(name, &self.out, format)?;
        if made.len() > 1 {
            let best_for = |device: &Target| {
                let fits = made
                    .iter()
                    .enumerate()
                    .filter_map(|(at, (it, _))| Some((it.as_ref()?.rank_on(device)?, at)));
                // The nearest miss gets to say why it cannot run.
                let kin = || {
                    made.iter().rposition(|(it, _)| {
                        it.as_ref().is_some_and(|it| it.vendor() == device.vendor())
                    })
                };
                fits.max().map(|(_, at)| at).or_else(kin)
            };
            let chosen = devices.iter().find_map(best_for);
            let choices = quoted_list(made.iter().filter_map(|(target, _)| target.as_ref()));
            ensure!(
                chosen.is_some(),
                Diagnostic::bad_input(format!(
                    "`{name}` has several variants, and no GPU here chooses among them"
                ))
                .hint(format!("choose with `--gpu` or `--site`: {choices}"))
            );
            made.swap(0, chosen.unwrap_or_default());
        }
        open(terminal, &made[0].1)
    }
}

fn open(terminal: &Terminal, path: &Path) -> Result<Runnable> {
    if path.is_dir() {
        let import = || terminal.with_engine(None, true, |context| Runnable::import(context, path));
        Runnable::of_stored_layout(&Config::load()?.store, path).or_else(|_| import())
    } else {
        Runnable::of_file(path)
    }
}

fn variable(text: &str) -> Result<(String, Option<String>), Diagnostic> {
    let (name, value) =
        text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
    if name.is_empty() || !is_identifier(name) {
        return Err(Diagnostic::bad_input(format!("`{name}` is no variable's name"))
            .hint("write `--env NAME=VALUE`"));
    }
    Ok((name.into(), value.map(String::from)))
}
