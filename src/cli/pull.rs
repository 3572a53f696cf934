use std::fmt::{self, Display};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};

use super::Terminal;
use super::image::{ImageArgument, TargetArguments};
use super::output::size;
use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
use crate::format::oci::Reference;
use crate::format::signature::PublicKey;
use crate::image::source::Selector;
use crate::ops::export::Form;
use crate::ops::pull::{self, Destination, Pulled};
use crate::ops::resolve::file_stem;
use crate::system::gpus;

#[derive(Args)]
pub struct Pull {
    /// docker://…, oras://…, oci:…, oci-archive:…, docker-archive:…, or NAME[:TAG] in the `registry` that is set
    image: String,
    #[command(flatten)]
    target: TargetArguments,
    /// The file to write, or a folder for it [default: NAME-TARGET.sif]
    #[arg(short, long = "output", value_name = "FILE")]
    out: Option<PathBuf>,
    /// What to write [default: by the file's ending, or else sif]
    #[arg(long)]
    format: Option<Format>,
    /// How many threads to use [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// Refuse an image that this public key has not signed
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// For Apptainer
    Sif,
    /// For enroot and pyxis
    Sqsh,
}

impl Pull {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let (_, target) = self.target.site_and_target()?;
        let key =
            self.key.as_deref().map(|path| super::read_key(path, PublicKey::parse)).transpose()?;
        let is_named_sqsh =
            self.out.as_deref().and_then(Path::extension).is_some_and(|it| it == "sqsh");
        let form = if self.format.map_or(is_named_sqsh, |it| it == Format::Sqsh) {
            Form::Sqsh
        } else {
            Form::Sif
        };

        let pulled = terminal.with_engine(self.jobs, false, |context| {
            let reference = self.reference(context.config)?;
            let path = |target: Option<&Target>| {
                let stem = reference.file_stem();
                // A variant's own tag has the target in it already.
                let target = target.filter(|target| !stem.ends_with(&target.slug()));
                let name = format!("{}.{}", file_stem(&stem, target), form.ending());
                match &self.out {
                    Some(folder)
                        if folder.is_dir()
                            || folder.as_os_str().as_encoded_bytes().ends_with(b"/") =>
                    {
                        Destination { path: folder.join(name), is_named: false }
                    }
                    out => Destination {
                        path: out.clone().unwrap_or(name.into()),
                        is_named: out.is_some(),
                    },
                }
            };
            let want = target.as_ref().map_or(Selector::Detected(&gpus::detect), Selector::Target);
            pull::pull(context, &reference, &want, key.as_ref(), form, path)
                .with_context(|| format!("cannot pull `{}`", self.image))
        })?;
        terminal.output.print(&pulled)
    }

    fn reference(&self, config: &crate::system::config::Config) -> Result<Reference> {
        let text = &self.image;
        let is_short =
            !text.contains('/') && text.parse::<Reference>().is_err() && !Path::new(text).is_file();
        if is_short && !Path::new(text).join(crate::format::oci::layout::MARKER.0).exists() {
            return config.in_registry(text)?.map(Reference::Docker).with_context(|| {
                Diagnostic::bad_input(format!("there is no registry in which to look for `{text}`"))
                    .hint("write `docker://REGISTRY/NAME`, or set `registry` in imgbuild's config.toml")
            });
        }
        match ImageArgument::parse(text)? {
            ImageArgument::Reference(reference) => Ok(reference),
            _ => bail!(Diagnostic::bad_input(format!("`{text}` is a file, not a reference"))
                .hint("a SIF needs no pulling; for an archive, put `oci-archive:` or `docker-archive:` in front")),
        }
    }
}

impl Display for Pulled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}  {}  {}", self.path, self.digest, size(self.size))
    }
}
