use std::fmt::{self, Display};
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use clap::Args;

use super::Terminal;
use super::arguments::DEFAULT_OUT;
use super::image::{ImageArgument, parse_targets};
use super::output::table;
use crate::base::diagnostic::Diagnostic;
use crate::base::target::Target;
use crate::format::oci::{Name, Reference};
use crate::format::signature::PrivateKey;
use crate::image::Source;
use crate::image::source::Selector;
use crate::ops::Context;
use crate::ops::push::{self, PushItem, Pushed};
use crate::system::host;

#[derive(Args)]
pub struct Push {
    /// A spec that was made, a .sif file, or an image reference
    image: String,
    /// docker://… for the OCI image, or oras://… for the SIF itself [default: the spec's name in the `registry` that is set]
    destination: Option<String>,
    /// Only this variant; may be repeated
    #[arg(long = "gpu", value_name = "TARGET", value_delimiter = ',')]
    gpus: Vec<String>,
    /// Where `make` put a spec's images
    #[arg(short, long = "output", value_name = "DIR", default_value = DEFAULT_OUT)]
    out: PathBuf,
    /// Sign with this private key; `COSIGN_PASSWORD` opens one of cosign's
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl Push {
    pub fn run(&self, terminal: &Terminal) -> Result<()> {
        let image = ImageArgument::parse(&self.image)?;
        let targets = parse_targets(&self.gpus)?;
        let password = host::text_variable("COSIGN_PASSWORD").unwrap_or_default();
        let key = self
            .key
            .as_deref()
            .map(|path| super::read_key(path, |text| PrivateKey::parse(text, &password)))
            .transpose()?;
        let pushed = terminal.with_engine(None, false, |context| {
            let (name, is_oras) = self.destination(context, &image)?;
            let are_all = targets.is_empty() && matches!(image, ImageArgument::Name(_));
            let images = match image {
                ImageArgument::Name(spec) => ImageArgument::made(
                    &spec,
                    &targets,
                    &self.out,
                    if is_oras { &["sif"] } else { &["oci", "sif"] },
                )?,
                other => vec![other],
            };
            let mut variants = Vec::new();
            for image in &images {
                variants.extend(load(
                    context,
                    image,
                    if images.len() > 1 { &[] } else { &targets },
                    is_oras,
                )?);
            }
            push::push(context, &variants, &name, key.as_ref(), are_all)
                .with_context(|| format!("cannot push to `{name}`"))
        })?;
        terminal.output.print(&pushed)
    }

    /// Where to push, and whether the SIF itself goes there.
    fn destination(&self, context: &Context<'_>, image: &ImageArgument) -> Result<(Name, bool)> {
        let named = match (&self.destination, image) {
            (Some(text), _) => Some(text.parse()?),
            (None, ImageArgument::Name(spec)) => {
                context.config.in_registry(spec)?.map(Reference::Docker)
            }
            (None, _) => None,
        };
        match named {
            Some(Reference::Docker(name)) => Ok((name, false)),
            Some(Reference::Oras(name)) => Ok((name, true)),
            _ => bail!(
                Diagnostic::bad_input("there is no registry to push to")
                    .hint("add `docker://REGISTRY/NAME:TAG` or `oras://REGISTRY/NAME:TAG`")
            ),
        }
    }
}

fn load(
    context: &Context<'_>,
    image: &ImageArgument,
    targets: &[Target],
    is_oras: bool,
) -> Result<Vec<PushItem>> {
    match image {
        ImageArgument::Sif(path) if is_oras => Ok(vec![PushItem::of_sif(context, path)?]),
        ImageArgument::Sif(path) => {
            let image = crate::image::source::describe_sif(path)?.image;
            let is_here = |image: &crate::format::oci::Image| {
                image.manifest.layers.iter().all(|it| context.store.has_blob(it.digest, it.size))
            };
            let image = image.filter(is_here).with_context(|| {
                Diagnostic::bad_input(format!(
                    "the store lacks the layers that `{}` was made of",
                    path.display()
                ))
                .hint("push the file itself to `oras://`, or push its OCI layout")
            })?;
            Ok(vec![PushItem::of_image(
                context,
                &Source::in_store(context.store, image.digest()),
                &image,
            )?])
        }
        ImageArgument::Reference(reference) if !is_oras => {
            let medium = Source::open(&context.fetcher, reference, None)?;
            let mut artifacts = Vec::new();
            for target in targets {
                artifacts.push(medium.choose(&Selector::Target(target))?.1);
            }
            for candidate in medium.candidates()?.iter().filter(|_| targets.is_empty()) {
                artifacts.push(medium.artifact(candidate.digest)?);
            }
            artifacts
                .into_iter()
                .map(|it| PushItem::of_image(context, &medium, &it.into_image()?))
                .collect()
        }
        _ => bail!(
            Diagnostic::bad_input("`oras://` takes a SIF")
                .hint("make one with `imgbuild pull`, and push that file")
        ),
    }
}

impl Display for Pushed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&table(
            self.tags.iter().map(|tag| [tag.reference.clone(), tag.digest.to_string()]),
        ))
    }
}
